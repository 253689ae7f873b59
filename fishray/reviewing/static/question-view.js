// A question's frame, crops and loop, and the answer that the reviewer builds on them.

import { createPainter, el, getPointerPosition, setChildren, trackDrag } from "./dom.js";
import { abbreviateName, clamp, formatClassName } from "./format.js";
import { drawCountingShapes, drawLabel, drawOutline, ImageViewport } from "./frame-view.js";

const COLOURS = { kept: "#ffd14a", added: "#8cf0a0", false: "#ff5d73", absent: "#ff5d73" };
const CAPTIONS = { false: "false track", absent: "not here", added: "added" };
const MIN_DRAG_PX = 5;
const LOOP_WIDTH = 960;
const LOOP_FRAME_MS = 160;
const CROP_SIZE = [224, 144];

export class QuestionView extends ImageViewport {
  crops = el(".question-crops");
  loopCanvas = el("canvas", { "aria-label": "A short loop around the frame" });
  question = null;
  boxes = []; // the question's boxes and the added ones, each with a `state` from `COLOURS`
  isLoopEnlarged = false;
  areBoxesHidden = false;
  #draftCorners = null;
  #loopImages = [];
  #loopIndex = 0;
  #loopTimer;

  constructor(onChange) {
    super();
    this.onChange = onChange;
    this.repaint = createPainter(this.canvas, (context) => this.#draw(context));
    this.repaintLoop = createPainter(this.loopCanvas, (...args) => this.#drawLoop(...args));
    this.canvas.onpointerdown = (event) => this.question && this.#handlePointerDown(event);
  }

  get imageSize() {
    return [this.question?.width ?? 1, this.question?.height ?? 1];
  }

  get countedBoxes() {
    return this.boxes.filter((box) => ["kept", "added"].includes(box.state) && !box.isIgnored);
  }

  get hasChanges() {
    return this.boxes.some((box) => box.state !== "kept");
  }

  showQuestion(question, image) {
    Object.assign(this, { question, image, zoom: 1, isLoopEnlarged: false, areBoxesHidden: false });
    this.addedClassName = question.className ?? null;
    this.resetAnswer();
    this.stopLoop();
    this.repaintLoop();
  }

  resetAnswer() {
    const boxes = this.question.boxes.toSorted((a, b) => a.corners[0] - b.corners[0]);
    this.boxes = boxes.map((box) => ({ ...box, state: "kept" }));
    this.#update();
  }

  buildEdit() {
    const selectBoxes = (state) => this.boxes.filter((box) => box.state === state);
    return {
      action: "confirm_frame",
      step: this.question.step,
      kept: selectBoxes("kept").map((box) => box.track),
      false_tracks: selectBoxes("false").map((box) => box.track),
      added: selectBoxes("added").map((box) => ({ box: box.corners, class_name: box.className })),
    };
  }

  toggleBox(box, isFrameOnly) {
    if (box.state === "added") this.boxes.splice(this.boxes.indexOf(box), 1);
    else box.state = box.state !== "kept" ? "kept" : isFrameOnly ? "absent" : "false";
    this.#update();
  }

  /** Name the last added animal, and those that are added after it. */
  setAddedClassName(className) {
    this.addedClassName = className;
    Object.assign(this.boxes.findLast((box) => box.state === "added") ?? {}, { className });
    this.#update();
  }

  async playLoop(question) {
    if (question !== this.question) return;
    const images = (this.#loopImages = []);
    clearInterval(this.#loopTimer);
    this.#loopTimer = setInterval(() => {
      this.#loopIndex = (this.#loopIndex + 1) % Math.max(1, images.length);
      this.repaintLoop();
      if (this.isLoopEnlarged) this.repaint();
    }, LOOP_FRAME_MS);
    for (const step of question.loop) {
      if (images !== this.#loopImages) return;
      const { bitmap } = await question.frameCache.getFrame(step, LOOP_WIDTH);
      if (bitmap) images.push(bitmap);
    }
    if (images === this.#loopImages) this.loopCanvas.dataset.frames = images.length;
  }

  stopLoop() {
    clearInterval(this.#loopTimer);
    this.#loopImages = [];
    delete this.loopCanvas.dataset.frames;
  }

  get #loopImage() {
    return this.#loopImages[this.#loopIndex] ?? this.image?.bitmap;
  }

  #update() {
    setChildren(
      this.crops,
      this.boxes.map((box, index) => this.#renderCrop(box, index)),
      !this.boxes.length && el("p.muted", "The model counted no animal in this frame."),
    );
    this.repaint();
    this.onChange();
  }

  #handlePointerDown(event) {
    const start = getPointerPosition(this.canvas, event);
    const from = this.toImage(start);
    if (event.button !== 0) return trackDrag(this.canvas, event, (pointer) => this.alignPoint(from, pointer));
    const onMove = (point) => {
      if (!this.#draftCorners && Math.hypot(point[0] - start[0], point[1] - start[1]) < MIN_DRAG_PX) return;
      const to = this.toImage(point);
      this.#draftCorners = [Math.min, Math.max].flatMap((select) => from.map((value, axis) => select(value, to[axis])));
      this.repaint();
    };
    trackDrag(this.canvas, event, onMove, (isReleased) => {
      const corners = this.#draftCorners;
      this.#draftCorners = null;
      const isInImage = Math.hypot(...this.toScreen(from).map((value, axis) => value - start[axis])) < 1;
      if (isReleased && corners && corners[2] > corners[0] && corners[3] > corners[1]) this.#addBox(corners);
      else if (isReleased && !corners && isInImage) this.#handleClick(from, event);
      this.repaint();
    });
  }

  #handleClick([x, y], { altKey, shiftKey }) {
    const containsPoint = ([x1, y1, x2, y2]) => x >= x1 && x <= x2 && y >= y1 && y <= y2;
    const getArea = ({ corners: [x1, y1, x2, y2] }) => (x2 - x1) * (y2 - y1);
    const [hit] = this.boxes.filter((box) => containsPoint(box.corners)).sort((a, b) => getArea(a) - getArea(b));
    if (hit && !altKey) return this.toggleBox(hit, shiftKey);
    const offsets = [-0.5, 0.5].flatMap((sign) => this.question.boxSize.map((side) => sign * Math.max(side, 2)));
    const defaultCorners = offsets.map((offset, index) =>
      clamp([x, y][index % 2] + offset, 0, this.imageSize[index % 2]),
    );
    this.#addBox(this.#unusedSuggestions.find(containsPoint) ?? defaultCorners);
  }

  get #unusedSuggestions() {
    return this.question.suggestions.filter((corners) => !this.boxes.some((box) => box.corners === corners));
  }

  #addBox(corners) {
    const [x, y] = [0, 1].map((axis) => (corners[axis] + corners[axis + 2]) / 2);
    const isIgnored = this.question.regions.some(([x1, y1, x2, y2]) => x >= x1 && x <= x2 && y >= y1 && y <= y2);
    this.boxes.push({
      corners,
      isIgnored,
      state: "added",
      className: this.addedClassName ?? this.question.defaultClassName,
    });
    this.#update();
  }

  #draw(context) {
    if (!this.question) return;
    const { view } = this;
    const toScreen = (values) => this.toScreen(values, view);
    const bitmap = this.isLoopEnlarged ? this.#loopImage : this.image.bitmap;
    if (bitmap) context.drawImage(bitmap, ...view.origin, ...view.imageSize.map((side) => side * view.scale));
    drawCountingShapes(context, this.question, toScreen);
    this.canvas.dataset.question = `${this.question.video} ${this.question.frame}`;
    if (this.isLoopEnlarged || this.areBoxesHidden) return;
    for (const corners of this.#unusedSuggestions) drawOutline(context, toScreen(corners), "#ffffff", 1.5, [3, 3]);
    const hasSeveralClasses = new Set(this.boxes.map((box) => box.className)).size > 1;
    const obstacles = [...this.boxes.map((box) => box.corners), ...this.#unusedSuggestions].map(toScreen);
    this.boxes.forEach((box, index) => {
      const [corners, isRemoved] = [obstacles[index], ["false", "absent"].includes(box.state)];
      const isOtherClass = box.state === "kept" && this.question.className && box.className !== this.question.className;
      const colour = box.isIgnored ? "#8fa6b0" : isOtherClass ? "#82e2ff" : COLOURS[box.state];
      const number = `${isRemoved ? "✕ " : ""}${index + 1}`;
      const texts = hasSeveralClasses
        ? [`${number} ${abbreviateName(formatClassName(box.className))}`, number]
        : [number];
      drawOutline(context, corners, colour, 2, isRemoved ? [5, 4] : []);
      drawLabel(context, texts, corners, colour, false, obstacles);
    });
    if (this.#draftCorners) drawOutline(context, toScreen(this.#draftCorners), COLOURS.added, 2);
  }

  #drawLoop(context, width, height) {
    const bitmap = this.#loopImage;
    if (!bitmap) return;
    const scale = Math.min(width / bitmap.width, height / bitmap.height);
    const size = [bitmap.width * scale, bitmap.height * scale];
    context.drawImage(bitmap, (width - size[0]) / 2, (height - size[1]) / 2, ...size);
  }

  #renderCrop(box, index) {
    const [canvas, { bitmap }] = [el("canvas", { width: CROP_SIZE[0], height: CROP_SIZE[1] }), this.image];
    if (bitmap) {
      const [x1, y1, x2, y2] = box.corners.map((value) => (value * bitmap.width) / this.question.width);
      const zoom = 0.8 * Math.min(CROP_SIZE[0] / Math.max(x2 - x1, 8), CROP_SIZE[1] / Math.max(y2 - y1, 8));
      const origin = [CROP_SIZE[0] / 2 - (zoom * (x1 + x2)) / 2, CROP_SIZE[1] / 2 - (zoom * (y1 + y2)) / 2];
      const context = canvas.getContext("2d");
      context.drawImage(bitmap, ...origin, bitmap.width * zoom, bitmap.height * zoom);
      const corners = [x1, y1, x2, y2].map((value, edge) => origin[edge % 2] + zoom * value);
      drawOutline(context, corners, COLOURS[box.state], 2);
    }
    const name = formatClassName(box.className);
    return el(
      `figure.${box.state}`,
      { onclick: (event) => this.toggleBox(box, event.shiftKey), title: name },
      canvas,
      el(
        "figcaption",
        el("b", `#${index + 1}`),
        " ",
        box.isIgnored ? "not counted" : (CAPTIONS[box.state] ?? (name.length > 13 ? abbreviateName(name) : name)),
      ),
    );
  }
}
