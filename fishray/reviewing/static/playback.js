// Playback. At speed <= 1 every analysed frame is displayed, even if that is slower; at speed > 1 frames are dropped.

import { findFloorIndex } from "./format.js";

const SPEEDS = [1, 2, 4, 0.25, 0.5];
const MAX_FRAME_DELAY_MS = 1000;

export class Playback {
  speed = 1;
  #runToken = null;

  constructor(session) {
    this.session = session;
  }

  get isPlaying() {
    return this.#runToken !== null;
  }

  changeSpeed() {
    this.speed = SPEEDS[(SPEEDS.indexOf(this.speed) + 1) % SPEEDS.length];
    this.session.emit("playback");
  }

  toggle() {
    return this.isPlaying ? this.stop() : this.#play();
  }

  stop() {
    if (!this.isPlaying) return;
    this.#runToken = null;
    this.session.emit("playback");
  }

  async #play() {
    const [{ session }, runToken] = [this, (this.#runToken = {})];
    session.emit("playback");
    if (session.step === session.stepCount - 1) await session.seek(0);
    let deadline = performance.now();
    while (this.#runToken === runToken && session.step < session.stepCount - 1) {
      const [{ times }, { step }] = [session.layout, session];
      const lagMs = Math.max(0, performance.now() - deadline);
      const next = Math.max(
        step + 1,
        this.speed > 1 ? findFloorIndex(times, times[step] + (lagMs * this.speed) / 1000) : 0,
      );
      deadline += Math.min(MAX_FRAME_DELAY_MS, (1000 * (times[next] - times[step])) / this.speed);
      if (this.speed <= 1) deadline = Math.max(deadline, performance.now());
      await new Promise((resolve) => setTimeout(resolve, deadline - performance.now()));
      if (this.#runToken === runToken) await session.seek(next);
    }
    if (this.#runToken === runToken) this.stop();
  }
}
