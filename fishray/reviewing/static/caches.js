// LRU caches of frame images and boxes by step. They store promises, so concurrent lookups share one request.

import { buildUrl, getJson, sendRequest } from "./api.js";

const MAX_CACHED_FRAMES = 24;
const MAX_CACHED_CHUNKS = 12;
const CHUNK_STEPS = 64;
const NO_BOXES = { current: [], model: [], imported: [] };

class PromiseCache extends Map {
  constructor(capacity) {
    super();
    this.capacity = capacity;
  }

  /** A rejected promise is evicted, so that the next lookup retries. */
  getOrLoad(key, loadValue) {
    const promise = this.get(key) ?? loadValue();
    this.delete(key);
    this.set(key, promise);
    if (this.size > this.capacity) this.delete(this.keys().next().value);
    promise.catch(() => this.delete(key));
    return promise;
  }
}

export class FrameCache {
  #cache = new PromiseCache(MAX_CACHED_FRAMES);

  constructor(sequence) {
    this.sequence = sequence;
  }

  /** Resolves to `{bitmap}` or `{error}` and never rejects, because boxes are editable without the image. */
  getFrame(step, width) {
    const loadValue = async () => {
      const response = await sendRequest(buildUrl("frame", { sequence: this.sequence, step, width }));
      return { bitmap: await createImageBitmap(await response.blob()) };
    };
    return this.#cache.getOrLoad(`${step} ${width}`, loadValue).catch((error) => ({ error: error.message }));
  }
}

export class BoxCache {
  #cache = new PromiseCache(MAX_CACHED_CHUNKS);

  constructor(sequence, onRevision) {
    Object.assign(this, { sequence, onRevision });
  }

  async getLayers(step) {
    const start = step - (step % CHUNK_STEPS);
    return (await this.#cache.getOrLoad(start, () => this.#loadChunk(start))).get(step) ?? NO_BOXES;
  }

  async #loadChunk(start) {
    const chunk = await getJson("boxes", { sequence: this.sequence, start, steps: CHUNK_STEPS });
    this.onRevision(chunk.revision);
    const layersByStep = new Map();
    for (const layer of Object.keys(NO_BOXES)) {
      for (const [step, track, x1, y1, x2, y2, score, origin, checked] of chunk[layer]) {
        if (!layersByStep.has(step)) layersByStep.set(step, { current: [], model: [], imported: [] });
        layersByStep.get(step)[layer].push({ track, corners: [x1, y1, x2, y2], score, origin, checked });
      }
    }
    return layersByStep;
  }
}
