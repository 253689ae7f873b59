// The timeline: reviewed ranges, the count per frame, and one bar per track.

import { createPainter, el, getPointerPosition, trackDrag } from "./dom.js";
import { clamp, findFloorIndex, FONT, formatTime, getTrackColour } from "./format.js";

const GUTTER = 74;
const MARGIN = 14;
const ROWS = { ruler: [0, 20], state: [22, 10], count: [38, 44], tracks: [90] }; // top and height
const MIN_VISIBLE_STEPS = 20;
const TICKS_S = [0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400];
const [MUTED, GRID, ACCENT, GOOD, WARN] = ["#8aa1ab", "#1d313b", "#4cc3d1", "#5ccf95", "#f0b24f"];

export class Timeline {
  #chart = el("canvas");
  #cursor = el("canvas.timeline-cursor", { "aria-label": "Timeline" }); // own canvas: a seek need not redraw #chart
  element = el(".timeline", this.#chart, this.#cursor);
  #bars = [];

  constructor(session, onPointerDown) {
    this.session = session;
    this.view = [0, session.stepCount];
    const paintChart = createPainter(this.#chart, (...args) => this.#drawChart(...args));
    const paintCursor = createPainter(this.#cursor, (...args) => this.#drawCursor(...args));
    this.repaint = () => [paintChart(), paintCursor()];
    session.on("overview", () => this.#setView(this.view[0], this.view[1] - this.view[0]));
    session.on("selection", this.repaint);
    session.on("step", () => [this.#scrollToStep(), paintCursor()]);
    this.#cursor.onpointerdown = (event) => [onPointerDown(), this.#handlePointerDown(event)];
    this.#cursor.onpointermove = (event) => this.#handleHover(getPointerPosition(this.#cursor, event));
    this.#cursor.oncontextmenu = (event) => event.preventDefault();
    this.#cursor.onwheel = (event) => this.#handleWheel(event);
  }

  zoomBy(factor, pivot = this.session.step + 0.5) {
    const [[start, stop], { stepCount }] = [this.view, this.session];
    const length = clamp((stop - start) / factor, Math.min(MIN_VISIBLE_STEPS, stepCount), stepCount);
    this.#setView(pivot - ((pivot - start) * length) / (stop - start), length);
  }

  #setView(start, requestedLength) {
    const length = Math.min(requestedLength, this.session.stepCount);
    const first = clamp(start, 0, this.session.stepCount - length);
    this.view = [first, first + length];
    this.repaint();
  }

  #scrollToStep() {
    const [[start, stop], { step }] = [this.view, this.session];
    if (step + 1 <= start || step >= stop) this.#setView(step - (stop - start) * 0.2, stop - start);
  }

  get #scale() {
    return (this.element.clientWidth - GUTTER - MARGIN) / (this.view[1] - this.view[0]);
  }

  #createStepToX() {
    const [scale, [start, stop]] = [this.#scale, this.view];
    return (step) => GUTTER + (clamp(step, start, stop) - start) * scale;
  }

  #toFractionalStep(x) {
    return this.view[0] + (x - GUTTER) / this.#scale;
  }

  #getStepAt([x]) {
    return clamp(Math.floor(this.#toFractionalStep(x)), 0, this.session.stepCount - 1);
  }

  #findTrackAt([x, y]) {
    return this.#bars.find((bar) => x >= bar.left - 2 && x <= bar.right + 2 && y >= bar.top && y < bar.bottom)?.track;
  }

  #handlePointerDown(event) {
    const { session } = this;
    const point = getPointerPosition(this.#cursor, event);
    const [step, track, [start, stop]] = [this.#getStepAt(point), this.#findTrackAt(point), this.view];
    if (event.button !== 0) {
      return trackDrag(this.#cursor, event, ([x]) => this.#setView(start - (x - point[0]) / this.#scale, stop - start));
    }
    if (!event.shiftKey) {
      if (track) session.select([track.id]);
      session.seek(track ? clamp(step, track.first, track.last) : step);
      return trackDrag(this.#cursor, event, (pointer) => session.seek(this.#getStepAt(pointer)));
    }
    let isDragged = false;
    const extendRange = (pointer) => {
      const endStep = this.#getStepAt(pointer);
      isDragged ||= Math.abs(pointer[0] - point[0]) > 3;
      if (isDragged) session.setRange([Math.min(step, endStep), Math.max(step, endStep) + 1]);
    };
    trackDrag(this.#cursor, event, extendRange, () => !isDragged && track && session.toggleTrack(track.id));
  }

  #handleHover(point) {
    const track = this.#findTrackAt(point);
    this.#cursor.title = track ? `Track ${track.id}` : "";
    this.#cursor.style.cursor = track ? "pointer" : "col-resize";
  }

  #handleWheel(event) {
    event.preventDefault();
    const isHorizontal = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    const [x] = getPointerPosition(this.#cursor, event);
    if (isHorizontal) this.#setView(this.view[0] + event.deltaX / this.#scale, this.view[1] - this.view[0]);
    else this.zoomBy(Math.exp(-clamp(event.deltaY, -120, 120) / 250), this.#toFractionalStep(x));
  }

  #drawChart(context, width, height) {
    const x = this.#createStepToX();
    Object.assign(context, { font: `11px ${FONT}`, fillStyle: MUTED, textBaseline: "middle" });
    for (const [name, y] of [
      ["Reviewed", 27],
      ["Count", 60],
      ["Tracks", 98],
    ])
      context.fillText(name, MARGIN, y);
    this.#drawRuler(context, x, height);
    this.#drawStates(context, x);
    this.#drawCount(context, x);
    this.#drawTracks(context, x, height - ROWS.tracks[0] - 6);
  }

  #drawRuler(context, x, height) {
    const { times, chapters } = this.session.layout;
    const [from, to] = [times[Math.floor(this.view[0])], times[Math.ceil(this.view[1] - 1e-6) - 1]];
    const intervalS = TICKS_S.find((interval) => (to - from) / interval < (x(Infinity) - GUTTER) / 80) ?? to;
    for (let tick = Math.ceil(from / intervalS); tick * intervalS <= to; tick += 1) {
      const left = x(findFloorIndex(times, tick * intervalS + 1e-4) + 0.5);
      context.fillStyle = GRID;
      context.fillRect(left, 4, 1, height);
      context.fillStyle = MUTED;
      context.fillText(formatTime(tick * intervalS, intervalS < 1 ? 1 : 0), left + 5, 11);
    }
    context.fillStyle = "#5b737e";
    for (const { first } of chapters)
      if (first > this.view[0] && first < this.view[1]) context.fillRect(x(first), 20, 1, height);
  }

  #drawStates(context, x) {
    const { overview, layout } = this.session;
    const [top, height] = ROWS.state;
    const bands = [
      [[this.view], GRID, 0, height],
      [layout.imported, "#dbe6ea", height + 1, 2],
      [overview.reviewed, GOOD, 0, height],
      [overview.differing, WARN, height - 4, 4],
    ];
    for (const [ranges, colour, offsetY, thickness] of bands) {
      context.fillStyle = colour;
      for (const [start, stop] of ranges.filter((range) => this.#isInView(...range))) {
        context.fillRect(x(start), top + offsetY, Math.max(1, x(stop) - x(start)), thickness);
      }
    }
  }

  #isInView(start, stop) {
    return stop > this.view[0] && start < this.view[1];
  }

  /** Each pixel column shows the maximum count of its steps, so that downsampling loses no peak. */
  #drawCount(context, x) {
    const { countSteps, countValues, counts } = this.session.overview;
    const [[top, height], columnMaxima] = [ROWS.count, new Float64Array(Math.ceil(x(Infinity)) + 1)];
    const maxCount = countValues.reduce((a, b) => Math.max(a, b), 1);
    for (let run = findFloorIndex(countSteps, this.view[0]); countSteps[run] < this.view[1]; run += 1) {
      const [left, right] = [Math.round(x(countSteps[run])), Math.round(x(countSteps[run + 1] ?? Infinity))];
      for (let column = left; column < Math.max(right, left + 1); column += 1)
        columnMaxima[column] = Math.max(columnMaxima[column], countValues[run]);
    }
    for (let column = GUTTER; column < Math.round(x(Infinity)); column += 1) {
      const y = top + height - ((height - 9) * columnMaxima[column]) / maxCount;
      context.fillStyle = `${ACCENT}38`;
      context.fillRect(column, y, 1, top + height - y);
      context.fillStyle = columnMaxima[column] ? ACCENT : GRID;
      context.fillRect(column, y - 1, 1, 1.5);
    }
    context.fillStyle = WARN;
    for (const { step } of counts.filter((row) => row.step !== null && this.#isInView(row.step, row.step + 1))) {
      context.fill(new Path2D(`M${x(step + 0.5) - 5} ${top - 1}h10l-5 7z`));
    }
  }

  #drawTracks(context, x, availableHeight) {
    const { overview, selection } = this.session;
    const tracks = overview.tracks.filter(
      (track) => track.state !== "deleted" && this.#isInView(track.first, track.last + 1),
    );
    const laneEnds = [];
    const lanes = tracks
      .sort((a, b) => a.first - b.first)
      .map((track) => {
        const freeLane = laneEnds.findIndex((end) => end < track.first);
        laneEnds[freeLane < 0 ? laneEnds.length : freeLane] = track.last;
        return freeLane < 0 ? laneEnds.length - 1 : freeLane;
      });
    const pitch = Math.min(17, availableHeight / laneEnds.length);
    this.#bars = tracks.map((track, index) => {
      const [left, top] = [x(track.first), ROWS.tracks[0] + lanes[index] * pitch];
      return { track, left, right: Math.max(left + 1.5, x(track.last + 1) - 1), top, bottom: top + pitch };
    });
    for (const bar of this.#bars) drawBar(context, bar, selection.includes(bar.track.id));
  }

  #drawCursor(context, width, height) {
    const [x, { step, range }] = [this.#createStepToX(), this.session];
    if (range && this.#isInView(...range)) {
      context.fillStyle = "#ffffff1c";
      context.fillRect(x(range[0]), 0, x(range[1]) - x(range[0]), height);
      context.fillStyle = "#ffffff80";
      for (const edge of range) context.fillRect(x(edge) - 0.5, 0, 1, height);
    }
    if (!this.#isInView(step, step + 1)) return;
    context.fillStyle = "#fff";
    context.fill(new Path2D(`M${x(step + 0.5) - 5} 0h10v4l-4.25 5V${height}h-1.5V9l-4.25-5z`));
  }
}

function drawBar(context, { track, left, right, top, bottom }, isSelected) {
  const [height, isSolid] = [Math.max(1, (bottom - top) * 0.82), isSelected || track.state === "accepted"];
  context.fillStyle = getTrackColour(track.id) + (isSolid ? "" : height < 6 ? "90" : "60");
  if (right - left < 6) context.fillRect(left, top, right - left, height);
  else {
    context.beginPath();
    context.roundRect(left, top, right - left, height, 3);
    context.fill();
  }
  if (isSelected)
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 1.5 }).strokeRect(
      left - 1,
      top - 1,
      right - left + 2,
      height + 2,
    );
  const label = `${track.state === "accepted" ? "✓ " : ""}${track.id}`;
  if (height < 9 || right - left < 8 * label.length + 6) return;
  Object.assign(context, { fillStyle: isSolid ? "#0a1820" : "#fff", font: `600 10px ${FONT}` });
  context.fillText(label, left + 5, top + height / 2 + 0.5);
}
