// Canvas that draws the current frame and its boxes, with zoom and pan.

import { createPainter, el, getPointerPosition } from "./dom.js";
import { abbreviateName, clamp, FONT, formatClassName, getTrackColour, isInRanges } from "./format.js";
import { DEFAULT_IMAGE_WIDTH } from "./session.js";

const MAX_ZOOM = 24;
const DARK_COLOUR = "#0a1820";

/** Zoom and pan of an image on a canvas. A subclass provides `imageSize` and `repaint`. */
export class ImageViewport {
  canvas = el("canvas.frame-view", { "aria-label": "The frame and its boxes" });
  zoom = 1;
  centre = [0.5, 0.5]; // normalised image coordinates

  constructor() {
    this.canvas.oncontextmenu = (event) => event.preventDefault();
    this.canvas.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-clamp(event.deltaY, -120, 120) / 400), getPointerPosition(this.canvas, event));
    };
  }

  /** `scale` is screen pixels per image pixel; `origin` is the screen position of the image's top left corner. */
  get view() {
    const { imageSize } = this;
    const canvasSize = [this.canvas.clientWidth, this.canvas.clientHeight];
    const scale = this.zoom * Math.min(canvasSize[0] / imageSize[0], canvasSize[1] / imageSize[1]);
    const origin = imageSize.map((side, axis) => {
      const slack = canvasSize[axis] - side * scale;
      return slack >= 0 ? slack / 2 : clamp(canvasSize[axis] / 2 - this.centre[axis] * side * scale, slack, 0);
    });
    return { scale, origin, imageSize, canvasSize };
  }

  toScreen(values, { scale, origin } = this.view) {
    return values.map((value, index) => origin[index % 2] + value * scale);
  }

  toImage(point) {
    const { scale, origin, imageSize } = this.view;
    return point.map((value, axis) => clamp((value - origin[axis]) / scale, 0, imageSize[axis]));
  }

  /** Set `zoom`, and pan so that the image point `target` is at the screen point `point`. */
  alignPoint(target, point, zoom = this.zoom) {
    this.zoom = clamp(zoom, 1, MAX_ZOOM);
    const { scale, imageSize, canvasSize } = this.view;
    this.centre = target.map((value, axis) => (value + (canvasSize[axis] / 2 - point[axis]) / scale) / imageSize[axis]);
    this.repaint();
  }

  zoomBy(factor, point = this.view.canvasSize.map((side) => side / 2)) {
    this.alignPoint(this.toImage(point), point, this.zoom * factor);
  }

  zoomTo([x1, y1, x2, y2], zoom) {
    const { canvasSize, scale } = this.view;
    const fitZoom = (this.zoom / scale) * Math.min(canvasSize[0] / (x2 - x1), canvasSize[1] / (y2 - y1));
    const canvasCentre = canvasSize.map((side) => side / 2);
    this.alignPoint([(x1 + x2) / 2, (y1 + y2) / 2], canvasCentre, zoom ?? fitZoom / 3);
  }
}

export class FrameView extends ImageViewport {
  draftBox = null; // {track, corners, step}: a box that is being dragged or nudged
  pendingBoxes = new Set(); // the draft boxes that are being saved
  hoveredTrack = null;

  constructor(session) {
    super();
    this.session = session;
    this.repaint = createPainter(this.canvas, (...args) => this.#draw(...args));
    session.on("frame selection overview layers", this.repaint);
  }

  get chapter() {
    return this.session.getChapterAt(this.session.currentFrame?.step ?? 0);
  }

  get imageSize() {
    return [this.chapter.width, this.chapter.height];
  }

  get visibleBoxes() {
    const { layers, selection, currentFrame } = this.session;
    const isVisible = (box) => selection.includes(box.track) || (box.checked ? layers.labels : layers.predictions);
    return currentFrame?.boxes.current.filter(isVisible) ?? [];
  }

  alignPoint(target, point, zoom) {
    super.alignPoint(target, point, zoom);
    const imageWidth = this.zoom > 1.5 ? Math.max(DEFAULT_IMAGE_WIDTH, this.imageSize[0]) : DEFAULT_IMAGE_WIDTH;
    if (imageWidth === this.session.imageWidth) return;
    this.session.imageWidth = imageWidth;
    this.session.seek(this.session.step);
  }

  #draw(context, width, height) {
    const { currentFrame, layers, selection, overview } = this.session;
    if (!currentFrame) return;
    const view = this.view;
    const toScreen = (values) => this.toScreen(values, view);
    const frame = toRectangle(toScreen([0, 0, ...view.imageSize]));
    context.fillStyle = "#101d24";
    if (currentFrame.image.bitmap) context.drawImage(currentFrame.image.bitmap, ...frame);
    else context.fillRect(...frame);
    drawCountingShapes(context, this.chapter, toScreen);
    for (const box of layers.imported ? currentFrame.boxes.imported : [])
      drawOutline(context, padBox(toScreen(box.corners), 3), "#fff", 1.5, [2, 3]);
    for (const box of layers.model ? currentFrame.boxes.model : [])
      drawOutline(context, padBox(toScreen(box.corners), 5), "#ff5d73", 1.5, [8, 3]);
    for (const track of selection) this.#drawTrajectory(context, track, toScreen);
    const drafts = [...this.pendingBoxes, this.draftBox].filter((box) => box?.step === currentFrame.step);
    const boxesByTrack = new Map(this.visibleBoxes.map((box) => [box.track, box]));
    for (const draft of drafts) boxesByTrack.set(draft.track ?? draft, { ...draft, origin: "drawn", checked: true });
    const boxes = [...boxesByTrack.values()];
    boxes.sort((a, b) => selection.includes(a.track) - selection.includes(b.track));
    const obstacles = boxes.map((box) => toScreen(box.corners));
    for (const box of boxes) {
      const [x1, y1, x2, y2] = toScreen(box.corners);
      if (x2 > 0 && y2 > 0 && x1 < width && y1 < height) this.#drawBox(context, box, [x1, y1, x2, y2], obstacles);
    }
    if (isInRanges(overview.reviewed, currentFrame.step)) {
      const [x1, y1, x2, y2] = toScreen([0, 0, ...view.imageSize]);
      const border = [Math.max(x1, 0) + 1, Math.max(y1, 0) + 1, Math.min(x2, width) - 1, Math.min(y2, height) - 1];
      drawOutline(context, border, "#5ccf95", 2);
    }
    this.canvas.dataset.step = currentFrame.step;
  }

  #drawBox(context, box, corners, obstacles) {
    const { selection, layers, tracks } = this.session;
    const [isScenery, isSelected] = [box.origin === "static" && !box.checked, selection.includes(box.track)];
    const colour = isScenery ? "#a9b8be" : box.track ? getTrackColour(box.track) : "#fff";
    const dashes = isScenery ? [1, 3] : { gap_filled: [3, 4], between: [9, 4] }[box.origin];
    const isDetailed = isSelected || box.track === this.hoveredTrack;
    drawOutline(context, corners, colour, box.checked || isDetailed ? 2.5 : 1.5, dashes);
    if (box.track && (layers.ids || isSelected)) {
      const className = tracks.has(box.track) && formatClassName(tracks.get(box.track).className);
      const hasSeveralClasses = this.session.overview.counts.length > 1;
      const name = isScenery
        ? "scenery"
        : isDetailed
          ? className
          : hasSeveralClasses && className && abbreviateName(className);
      const labelParts = [box.checked && "✓", box.track, name, isDetailed && box.score && box.score.toFixed(2)];
      const texts = [labelParts.filter(Boolean).join(" "), ...(isDetailed ? [] : [String(box.track)])];
      drawLabel(context, texts, corners, colour, box.checked || isSelected, obstacles);
    }
    if (isSelected && selection.length === 1) drawHandles(context, corners);
  }

  /** Draw the track's recent centres and, if it has no box in this frame, its previous box as a guide. */
  #drawTrajectory(context, track, toScreen) {
    const currentBox = this.session.findBox(track);
    const previousBoxes = this.session.currentFrame.previousBoxes.map((boxes) =>
      boxes.current.find((box) => box.track === track),
    );
    const path = [currentBox, ...previousBoxes].filter(Boolean).map((box) => toScreen(box.corners));
    context.save();
    Object.assign(context, { strokeStyle: getTrackColour(track), lineWidth: 2, lineCap: "round", globalAlpha: 0.55 });
    context.beginPath();
    for (const [x1, y1, x2, y2] of path) context.lineTo((x1 + x2) / 2, (y1 + y2) / 2);
    context.stroke();
    if (!currentBox && path.length) drawOutline(context, path[0], getTrackColour(track), 1, [2, 5]);
    context.restore();
  }
}

// Comparison layers are padded, because an unedited box would otherwise cover the identical box below it.
const padBox = ([x1, y1, x2, y2], padding) => [x1 - padding, y1 - padding, x2 + padding, y2 + padding];
const toRectangle = ([x1, y1, x2, y2]) => [x1, y1, x2 - x1, y2 - y1];

export function drawOutline(context, corners, colour, width, dashes = []) {
  context.setLineDash(dashes);
  for (const [strokeStyle, lineWidth] of [
    ["#00000070", width + 1.5],
    [colour, width],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth }).strokeRect(...toRectangle(corners));
  }
  context.setLineDash([]);
}

/** Draw the first of `texts` that fits above or below the box without covering any of `obstacles`, or else the last.
 * The tag becomes an obstacle itself. */
export function drawLabel(context, texts, corners, colour, isFilled, obstacles) {
  context.font = `600 12px ${FONT}`;
  const left = Math.max(0, corners[0] - 1);
  const tops = corners[1] < 21 ? [corners[3] + 4] : [corners[1] - 21, corners[3] + 4];
  const tags = texts.flatMap((text) => tops.map((top) => ({ text, top, width: context.measureText(text).width + 10 })));
  const isClear = ({ top, width }) =>
    !obstacles.some(([x1, y1, x2, y2]) => x1 < left + width && x2 > left && y1 < top + 17 && y2 > top);
  const { text, top, width } = tags.find(isClear) ?? tags.at(-tops.length);
  obstacles.push([left, top, left + width, top + 17]);
  context.fillStyle = isFilled ? colour : `${DARK_COLOUR}d0`;
  context.beginPath();
  context.roundRect(left, top, width, 17, 4);
  context.fill();
  context.fillStyle = isFilled ? DARK_COLOUR : colour;
  context.fillText(text, left + 5, top + 13);
}

function drawHandles(context, [x1, y1, x2, y2]) {
  Object.assign(context, { fillStyle: "#fff", strokeStyle: DARK_COLOUR, lineWidth: 1 });
  for (const [x, y] of [
    [x1, y1],
    [x2, y1],
    [x1, y2],
    [x2, y2],
  ]) {
    context.fillRect(x - 3.5, y - 3.5, 7, 7);
    context.strokeRect(x - 3.5, y - 3.5, 7, 7);
  }
}

export function drawCountingShapes(context, { regions, line }, toScreen) {
  context.fillStyle = "#0a182099";
  for (const region of regions) context.fillRect(...toRectangle(toScreen(region.slice(0, 4))));
  if (!line) return;
  const [x1, y1, x2, y2] = toScreen(line.slice(0, 4));
  Object.assign(context, { strokeStyle: "#ffffffa0", lineWidth: 1.5 });
  context.stroke(new Path2D(`M${x1} ${y1}L${x2} ${y2}`));
}
