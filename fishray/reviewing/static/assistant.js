// Labelling with the server's promptable model: a click gives a box, and one key follows it forwards.

import { getJson, postJson } from "./api.js";
import { showNotice } from "./dialogs.js";
import { formatCount } from "./format.js";
import { saveNewBox } from "./gestures.js";

const POLL_INTERVAL_MS = 150;

export class Assistant {
  #following = null; // {track, job, boxCount, isCancelled}
  #pendingClickCount = 0;
  #clicksFinished = Promise.resolve();

  constructor(session, frameView) {
    Object.assign(this, { session, frameView, isEnabled: !session.layout.isAnalysed });
  }

  get isFollowing() {
    return this.#following !== null;
  }

  get statusText() {
    if (!this.isFollowing) return this.#pendingClickCount > 0 && "Finding the animal…";
    const { track, boxCount, isCancelled } = this.#following;
    return isCancelled ? "Stopping…" : `Following track ${track}: ${formatCount(boxCount, "frame")}. F or Esc stops.`;
  }

  toggleClickMode() {
    this.isEnabled = !this.isEnabled;
    this.session.emit("assistant");
  }

  /** Add the box of the animal at `point`. It extends `track`, unless that is null. */
  segmentPoint(point, track) {
    const { session } = this;
    const { step } = session.currentFrame;
    this.#addPendingClicks(1);
    this.#clicksFinished = this.#clicksFinished.then(async () => {
      try {
        const { box } = await postJson("segment", { sequence: session.name, step, point });
        if (box) await saveNewBox(this.frameView, { track, step, corners: box });
        else showNotice("No animal was found there; drag its box instead", "warn");
      } catch (error) {
        showNotice(error.message, "bad");
      }
      this.#addPendingClicks(-1);
    });
  }

  /** Follow the selected track, showing each box as it arrives. They are saved as one edit, also after a stop. */
  async followTrack() {
    const { session, frameView } = this;
    await this.#clicksFinished;
    const [[track], { step }, previews] = [session.selection, session.currentFrame, new Map()];
    if (this.isFollowing) return;
    if (!session.findBox(track)) return showNotice("Select one box in this frame first", "warn");
    const following = (this.#following = { track, boxCount: 0, isCancelled: false });
    let state = { boxes: {} };
    try {
      session.emit("assistant");
      state = await postJson("follow", { sequence: session.name, step, track });
      while (state.isRunning) {
        await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
        if (following.isCancelled) await postJson("follow/cancel", { job: state.job });
        else state = await getJson("follow", { job: state.job });
        for (const [key, corners] of Object.entries(state.boxes).slice(previews.size)) {
          previews.set(key, { track, step: Number(key), corners });
          frameView.pendingBoxes.add(previews.get(key));
          session.seek(Number(key));
        }
        following.boxCount = previews.size;
        session.emit("assistant");
        if (following.isCancelled) break;
      }
      if (state.error) showNotice(state.error, "bad");
      else if (!previews.size && !following.isCancelled) showNotice("The animal was lost in the next frame", "warn");
    } catch (error) {
      showNotice(error.message, "bad");
    }
    if (previews.size) await session.edit({ action: "add_boxes", track, step, boxes: state.boxes });
    for (const box of previews.values()) frameView.pendingBoxes.delete(box);
    this.#following = null;
    session.emit("assistant");
    frameView.repaint();
  }

  stopFollowing() {
    if (this.#following) this.#following.isCancelled = true;
  }

  #addPendingClicks(delta) {
    this.#pendingClickCount += delta;
    this.session.emit("assistant");
  }
}
