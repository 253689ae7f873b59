// The review queue, and the user's position in it.

import { showNotice } from "./dialogs.js";
import { createTrackChip, el, setChildren } from "./dom.js";
import { formatNumber, formatTime, isInRanges } from "./format.js";

const KIND_LABELS = { maxn: "MaxN", scenery: "Scenery", join: "Join", weak: "Weak", still: "Still" };
const MAX_ROWS = 60;

const getItemKey = (item) => item.track ?? `step ${item.step}`;

/** The boxes that confirming `frame` would count. */
export const listAnimals = (frame) => frame.boxes.current.filter((box) => box.checked || box.origin !== "static");

export class ReviewQueue {
  element = el("ol.queue");
  #lastIndex = -1;
  #currentItem = null;

  constructor(player) {
    this.player = player;
    player.session.on("overview", () => this.render());
  }

  get #items() {
    return this.player.session.overview.queue;
  }

  get #currentIndex() {
    return this.#currentItem ? this.#items.findIndex((item) => getItemKey(item) === getItemKey(this.#currentItem)) : -1;
  }

  /** If the current item was resolved, it has left the queue and its successor is at `#lastIndex`. */
  move(offset) {
    const { length } = this.#items;
    if (!length) return showNotice("The queue is empty");
    const index =
      this.#currentIndex >= 0 ? this.#currentIndex + offset : Math.max(0, this.#lastIndex) + Math.min(offset, 0);
    this.#openItem((index + length) % length);
  }

  /** Whether the displayed frame is that of the question that was opened last, and still unconfirmed. */
  get isAtQuestion() {
    const [item, { currentFrame, overview }] = [this.#currentItem, this.player.session];
    return item?.track === null && currentFrame?.step === item.step && !isInRanges(overview.reviewed, item.step);
  }

  /** Resolves to the edit that confirms the question's boxes, once they include the pending edits. */
  async buildConfirmation() {
    const { session } = this.player;
    const { step } = session.currentFrame;
    await session.savesFinished;
    const boxes = await session.boxCache.getLayers(step);
    return { action: "confirm_frame", step, kept: listAnimals({ boxes }).map((box) => box.track) };
  }

  /** Open the next item if `edit` resolved the current one. After a correction, a question awaits its confirmation. */
  advanceIfResolved(edit) {
    const [item, { session }] = [this.#currentItem, this.player];
    if (this.isAtQuestion) return;
    const isAtCurrent = item && (item.track ? edit.tracks?.includes(item.track) : session.step === item.step);
    if (!isAtCurrent || this.#currentIndex >= 0 || !this.#items.length) return;
    if (item.track) this.move(1);
    else this.#openItem(0);
  }

  async #openItem(index) {
    const { session, frameView } = this.player;
    const item = this.#items[index];
    [this.#lastIndex, this.#currentItem] = [index, item];
    session.select(item.track ? [item.track] : []);
    this.render();
    this.element.querySelector(".active")?.scrollIntoView({ block: "nearest" });
    await this.player.goToStep(item.step);
    const box = session.findBox(item.track);
    if (box) frameView.zoomTo(box.corners, frameView.zoom);
    else frameView.zoomBy(0);
  }

  render() {
    const [currentIndex, { times }] = [this.#currentIndex, this.player.session.layout];
    const visibleItems = this.#items.slice(0, Math.max(currentIndex, this.#lastIndex, 0) + MAX_ROWS);
    const renderItem = (item, index) =>
      el(
        index === currentIndex ? "li.active" : "li",
        { onclick: () => this.#openItem(index) },
        item.track ? createTrackChip(item.track) : el("span.chip.frame", "frame"),
        el("span.reason", el(`b.kind-${item.kind}`, KIND_LABELS[item.kind]), " ", item.reason),
        el("span.muted.time", formatTime(times[item.step])),
      );
    const hiddenCount = this.#items.length - visibleItems.length;
    setChildren(
      this.element,
      visibleItems.map(renderItem),
      hiddenCount > 0 && el("p.muted", `and ${formatNumber(hiddenCount)} more`),
      !visibleItems.length && el("p.muted", "The queue is empty."),
    );
  }
}
