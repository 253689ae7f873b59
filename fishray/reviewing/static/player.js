// The player screen, for viewing and editing frames.

import { Assistant } from "./assistant.js";
import { createIcon, el, setChildren } from "./dom.js";
import { formatCount, formatNumber, formatTime, getCountAt, isInRanges } from "./format.js";
import { FrameView } from "./frame-view.js";
import { attachGestures, findTrackToExtend, GESTURES } from "./gestures.js";
import { createButton } from "./keys.js";
import { createPanel } from "./panel.js";
import { Playback } from "./playback.js";
import { createPlayerCommands } from "./player-commands.js";
import { listAnimals, ReviewQueue } from "./queue.js";
import { Timeline } from "./timeline.js";

const LAYERS = { predictions: "Predictions", labels: "Labels", ids: "Ids", model: "Uncorrected", imported: "Imported" };

export class Player {
  gestures = GESTURES;

  constructor(session) {
    this.session = session;
    this.playback = new Playback(session);
    this.frameView = new FrameView(session);
    this.timeline = new Timeline(session, () => this.playback.stop());
    this.queue = new ReviewQueue(this);
    this.assistant = new Assistant(session, this.frameView);
    this.commands = createPlayerCommands(this);
    attachGestures(this.frameView, this.assistant, () => this.playback.stop());
    const viewport = el(
      ".viewport",
      this.frameView.canvas,
      this.#createLiveElement(".overlay", "frame selection overview assistant", () => this.#renderOverlay()),
    );
    const transport = el(
      ".transport",
      this.#createLiveElement(".group", "playback", () => this.#renderPlayButtons()),
      this.#createLiveElement(".position", "frame", () => this.#renderPosition()),
      this.#createLiveElement(".group.layers", "layers overview", () => this.#renderLayerButtons()),
      this.#createLiveElement(".group.range", "assistant", () => this.#renderAssistantButtons()),
      this.#createLiveElement(".group.range", "selection overview", () => this.#renderRangeButtons()),
    );
    this.element = el("main.player", viewport, createPanel(this), transport, this.timeline.element);
  }

  activate() {
    this.session.seek(this.session.step);
  }

  deactivate() {
    this.assistant.stopFollowing();
    this.playback.stop();
  }

  goToStep(step) {
    this.playback.stop();
    return this.session.seek(step);
  }

  createButton(id, content, options) {
    return createButton(this.commands, id, content, options);
  }

  #createLiveElement(selector, eventTypes, render) {
    const element = el(selector, render());
    this.session.on(eventTypes, () => setChildren(element, render()));
    return element;
  }

  #renderOverlay() {
    const { currentFrame, overview } = this.session;
    if (!currentFrame) return null;
    const track = findTrackToExtend(this.session);
    const hint =
      this.assistant.statusText ||
      (track && `Track ${track} has no box here. Drag to give it one, or press Esc to draw a new animal.`) ||
      (this.queue.isAtQuestion &&
        `${formatCount(listAnimals(currentFrame).length, "animal")} here? A confirms this frame.`);
    return [
      el(
        ".frame-count",
        el("b", formatNumber(getCountAt(overview, currentFrame.step))),
        " counted",
        isInRanges(overview.reviewed, currentFrame.step) && el("span.good", createIcon("check"), "reviewed"),
      ),
      currentFrame.image.error && el(".image-error", `No image: ${currentFrame.image.error}`),
      hint && el(".hint", hint),
    ];
  }

  #renderPlayButtons() {
    const iconOnly = { showShortcut: false };
    const playIcon = createIcon(this.playback.isPlaying ? "pause" : "play");
    return [
      this.createButton("previous", createIcon("previous"), iconOnly),
      this.createButton("play", playIcon, { ...iconOnly, variant: "primary" }),
      this.createButton("next", createIcon("next"), iconOnly),
      this.createButton("speed", `${this.playback.speed}×`, iconOnly),
    ];
  }

  #renderPosition() {
    const { currentFrame, layout, step: requestedStep } = this.session;
    const step = currentFrame?.step ?? requestedStep;
    const file = this.session.getChapterAt(step).video.split("/").at(-1);
    return [el("b", formatTime(layout.times[step], 2)), el("span.muted", `frame ${layout.frames[step]} · ${file}`)];
  }

  #renderLayerButtons() {
    const { layers, layout } = this.session;
    const availableLayers = Object.entries(LAYERS).filter(([id]) => id !== "imported" || layout.imported.length);
    return availableLayers.map(([id, label]) =>
      this.createButton(id, label, { showShortcut: false, variant: layers[id] ? "active" : "inactive" }),
    );
  }

  #renderAssistantButtons() {
    const { isEnabled, isFollowing } = this.assistant;
    return [
      this.createButton("click-mode", "Click to box", {
        showShortcut: false,
        variant: isEnabled ? "active" : "inactive",
      }),
      this.createButton("follow", isFollowing ? "Stop" : "Follow"),
    ];
  }

  #renderRangeButtons() {
    const { range, layout } = this.session;
    const frames = range ? formatCount(range[1] - range[0], "frame") : "frame";
    return [
      this.createButton("range-start", "From"),
      this.createButton("range-stop", "To"),
      layout.imported.length > 0 && this.createButton("take", "Convert imported"),
      this.createButton("review", `Mark ${frames} reviewed`, { variant: range ? "primary" : "plain" }),
    ];
  }
}
