// Client state of an open sequence: server data, the displayed frame, the selection and pending edits.
// Events: step, frame, selection, overview, counts, layers, playback, saving, assistant.

import { getJson, postJson } from "./api.js";
import { BoxCache, FrameCache } from "./caches.js";
import { showFailure, showNotice } from "./dialogs.js";
import { clamp, findFloorIndex, formatCount } from "./format.js";

const PREFETCH_STEPS = 6;
const TRAJECTORY_STEPS = 20;
const DEFERRED_EDIT_DELAY_MS = 250;
const ACTION_LABELS = {
  set_box: "Set the box",
  delete_box: "Delete the box",
  interpolate: "Interpolate",
  accept: "Accept",
  delete_tracks: "Delete",
  set_class: "Set the class",
  set_id: "Change the id",
  swap: "Swap",
  review: "Mark as reviewed",
  unreview: "Withdraw the review",
  take_imported: "Convert imported labels",
  confirm_frame: "Confirm the count",
  add_boxes: "Add the followed boxes",
  undo: "Undo",
  redo: "Redo",
};
export const DEFAULT_IMAGE_WIDTH = 1920;

export class ReviewSession extends EventTarget {
  step = 0;
  currentFrame = null; // {step, image, boxes, previousBoxes}, replaced atomically so that boxes match the image
  selection = [];
  range = null; // [start, stop]
  layers = { predictions: true, labels: true, ids: true, model: false, imported: true };
  imageWidth = DEFAULT_IMAGE_WIDTH;
  savesFinished = Promise.resolve();
  newTrack = null; // {id, steps}: a track that is being drawn; `id` is null until its first box is saved
  #pendingEdits = [];
  #deferredEdit = null; // {save, timer}
  #failureCount = 0;
  #knownRevisions = new Set(); // loaded or created by this tab
  #loadCount = 0;
  #prefetchDirection = 1;
  #showError = ({ message }) => showNotice(message, "bad");
  #refreshFrame = coalesceCalls(() => this.#loadFrame(), this.#showError);
  #refreshOverview = coalesceCalls(
    async () => this.#setOverview(await getJson("overview", { sequence: this.name })),
    this.#showError,
  );

  constructor(name) {
    super();
    this.name = name;
  }

  on(eventTypes, listener) {
    for (const eventType of eventTypes.split(" ")) this.addEventListener(eventType, listener);
  }

  emit(eventType) {
    this.dispatchEvent(new Event(eventType));
  }

  /** Fetch all state again. Only this method adopts a revision that another tab created. */
  async load() {
    const [previousLayout, time] = [this.layout, this.layout?.times[this.step]];
    const layout = await getJson("layout", { sequence: this.name });
    const overview = await getJson("overview", { sequence: this.name });
    if (overview.sourceDigest !== layout.sourceDigest) return this.load();
    if (previousLayout?.sourceDigest !== layout.sourceDigest) {
      Object.assign(this, { layout, selection: [], range: null, currentFrame: null });
      this.frameCache = new FrameCache(this.name);
      this.step = findFloorIndex(layout.times, time ?? 0);
    }
    this.#loadCount += 1;
    this.#setRevision(overview.revision);
    this.#setOverview(overview);
    if (previousLayout) await this.#refreshFrame();
  }

  async checkForChanges() {
    this.#reloadIfChanged((await getJson("revision", { sequence: this.name })).revision);
  }

  get stepCount() {
    return this.layout.frames.length;
  }

  get pendingEditCount() {
    return this.#pendingEdits.length + (this.#deferredEdit ? 1 : 0);
  }

  getChapterAt(step) {
    return this.layout.chapters.findLast((chapter) => chapter.first <= step);
  }

  findBox(track) {
    return this.currentFrame?.boxes.current.find((box) => box.track === track);
  }

  seek(step) {
    const target = clamp(step, 0, this.stepCount - 1);
    this.#prefetchDirection = this.step - target > 0 && this.step - target < PREFETCH_STEPS ? -1 : 1;
    this.step = target;
    this.emit("step");
    return this.#refreshFrame();
  }

  select(tracks) {
    [this.selection, this.newTrack] = [[...new Set(tracks)], null];
    this.emit("selection");
  }

  toggleTrack(track) {
    const { selection } = this;
    this.select(selection.includes(track) ? selection.filter((selected) => selected !== track) : [...selection, track]);
  }

  setRange(range) {
    this.range = range;
    this.emit("selection");
  }

  /** Call `save` after a short delay, or before the next edit. It replaces an earlier call that is still waiting. */
  deferEdit(save) {
    clearTimeout(this.#deferredEdit?.timer);
    this.#deferredEdit = { save, timer: setTimeout(() => this.flushDeferredEdit(), DEFERRED_EDIT_DELAY_MS) };
    this.emit("saving");
  }

  flushDeferredEdit() {
    const deferredEdit = this.#deferredEdit;
    this.#deferredEdit = null;
    clearTimeout(deferredEdit?.timer);
    deferredEdit?.save();
  }

  /** Edits are sent in order, and one that repeats the pending edit is dropped. `edit.track` may be a `newTrack`.
   * Resolves, after the page is updated, to the server's result, or to null if the edit was not saved. */
  async edit(edit) {
    this.flushDeferredEdit();
    const [isHistoryAction, key] = [["undo", "redo"].includes(edit.action), JSON.stringify(edit)];
    if (!isHistoryAction && this.#pendingEdits.at(-1) === key) return null;
    const [loadCount, failureCount, selection] = [this.#loadCount, this.#failureCount, this.selection];
    const description = this.#describeEdit(edit);
    const sendEdit = async () => {
      try {
        if (loadCount !== this.#loadCount) throw new Error("the sequence was edited elsewhere");
        if (isHistoryAction && failureCount !== this.#failureCount) throw new Error("the edit before it was not saved");
        return await this.#sendEdit(edit, selection);
      } catch (error) {
        this.#failureCount += 1;
        if (error.status === 409) await this.load().catch(() => {});
        if (isHistoryAction && error.status === 400) showNotice(error.message, "warn");
        else showFailure(`Not saved: ${description}: ${error.message}`);
        return null;
      }
    };
    this.#pendingEdits.push(key);
    this.emit("saving");
    const result = await (this.savesFinished = this.savesFinished.then(sendEdit));
    this.#pendingEdits.shift();
    this.emit("saving");
    await this.#refreshFrame(); // first, because the server takes longer over the overview
    if (result) await this.#refreshOverview();
    return result;
  }

  /** The result is selected only if the selection is still `selection`, that of the time when the edit was made. */
  async #sendEdit(edit, selection) {
    const newTrack = edit.track?.steps ? edit.track : null;
    const body = {
      sequence: this.name,
      revision: this.revision,
      edit: newTrack ? { ...edit, track: newTrack.id } : edit,
    };
    const result = await postJson("edits", body);
    this.#setRevision(result.revision);
    if (result.counts) this.overview = { ...this.overview, counts: result.counts };
    if (result.counts) this.emit("counts");
    if (newTrack) newTrack.id = result.track;
    if (result.track && selection === this.selection) {
      this.selection = [result.track];
      this.emit("selection");
    }
    if (result.step !== null) this.seek(result.step);
    showNotice(result.description);
    return result;
  }

  #describeEdit({ action, track, tracks = Number.isInteger(track) ? [track] : [], step, start = step }) {
    const subject = tracks.length > 3 ? formatCount(tracks.length, "track") : `track ${tracks.join(", ")}`;
    const details = [tracks.length && subject, start !== undefined && `frame ${this.layout.frames[start]}`, this.name];
    return `${ACTION_LABELS[action]} (${details.filter(Boolean).join(", ")})`;
  }

  #setRevision(revision) {
    this.revision = revision;
    this.#knownRevisions.add(revision);
    this.boxCache = new BoxCache(this.name, (chunkRevision) => this.#reloadIfChanged(chunkRevision));
  }

  async #reloadIfChanged(revision) {
    if (this.pendingEditCount || this.#knownRevisions.has(revision)) return;
    this.#knownRevisions.add(revision);
    await this.load();
    showNotice("Updated with changes that were made elsewhere", "warn");
  }

  #setOverview(overview) {
    if (overview.revision !== this.revision) return void this.#reloadIfChanged(overview.revision);
    this.overview = overview;
    this.tracks = new Map(overview.tracks.map((track) => [track.id, track]));
    const selection = this.selection.filter((track) => this.tracks.has(track));
    if (selection.length < this.selection.length) this.selection = selection;
    this.emit("overview");
  }

  async #loadFrame() {
    const { step, frameCache, boxCache } = this;
    const previousRequests = Array.from({ length: Math.min(step, TRAJECTORY_STEPS) }, (_, offset) =>
      boxCache.getLayers(step - offset - 1),
    );
    const [image, boxes, ...previousBoxes] = await Promise.all([
      frameCache.getFrame(step, this.imageWidth),
      boxCache.getLayers(step),
      ...previousRequests,
    ]);
    if (frameCache !== this.frameCache) return;
    this.currentFrame = { step, image, boxes, previousBoxes };
    this.emit("frame");
    if (image.bitmap) this.#prefetchFrames(step);
  }

  async #prefetchFrames(from) {
    for (let offset = 1; offset <= PREFETCH_STEPS && this.step === from; offset += 1) {
      const step = clamp(from + this.#prefetchDirection * offset, 0, this.stepCount - 1);
      await Promise.allSettled([this.frameCache.getFrame(step, this.imageWidth), this.boxCache.getLayers(step)]);
    }
  }
}

/** Wrap `task` so that all calls made while it is running share a single additional run. */
function coalesceCalls(task, onError) {
  let [running, queued] = [Promise.resolve(), null];
  return () =>
    (queued ??= running.then(() => {
      queued = null;
      return (running = task().catch(onError));
    }));
}
