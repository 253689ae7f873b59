// DOM helpers. Strings are inserted as text nodes, so a file or class name is never parsed as HTML.

import { getTrackColour } from "./format.js";

/** Create an element from "tag.class.class" (the default tag is div), an optional properties object and children. */
export function el(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  if (content[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(content.shift())) {
      if (name === "style")
        Object.entries(value).forEach(([key, styleValue]) => element.style.setProperty(key, styleValue));
      else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (name.includes("-")) element.setAttribute(name, value);
      else element[name] = value;
    }
  }
  return setChildren(element, ...content);
}

export function setChildren(element, ...content) {
  element.replaceChildren(...content.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const ICONS = {
  play: "M5 3l8 5-8 5z",
  pause: "M5 3v10M11 3v10",
  previous: "M10 3L5 8l5 5",
  next: "M6 3l5 5-5 5",
  undo: "M6 3L3 6l3 3M3 6h6a3.5 3.5 0 010 7H6",
  redo: "M10 3l3 3-3 3M13 6H7a3.5 3.5 0 000 7h3",
  check: "M3 8.5l3.5 3.5L13 4.5",
};

export const createTrackChip = (id) => el("span.chip", { style: { "--colour": getTrackColour(id) } }, id);

/** Create a table header. The `labels` that are in `numericLabels` are right-aligned. */
export function createTableHead(labels, numericLabels) {
  const cells = labels.map((label) => el(numericLabels.includes(label) ? "th.number" : "th", label));
  return el("thead", el("tr", cells));
}

export function createIcon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.classList.add("icon");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

/** Returns a function that schedules `draw`, at most once per animation frame. A resize also draws. Units are CSS px. */
export function createPainter(canvas, draw) {
  let isScheduled = false;
  const paint = () => {
    isScheduled = false;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    if (!width || !height) return;
    const size = [width, height].map((side) => Math.round(side * devicePixelRatio));
    if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
    const context = canvas.getContext("2d");
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.clearRect(0, 0, width, height);
    draw(context, width, height);
  };
  new ResizeObserver(paint).observe(canvas);
  return () => {
    if (!isScheduled) requestAnimationFrame(paint);
    isScheduled = true;
  };
}

export function getPointerPosition(element, event) {
  const { left, top } = element.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

/** Call `onMove(point)` until the pointer is released (`onEnd(true)`) or cancelled (`onEnd(false)`). */
export function trackDrag(element, event, onMove, onEnd = () => {}) {
  const controller = new AbortController();
  const addListener = (type, listener) => element.addEventListener(type, listener, { signal: controller.signal });
  element.setPointerCapture(event.pointerId);
  addListener("pointermove", (moveEvent) => onMove(getPointerPosition(element, moveEvent)));
  for (const type of ["pointerup", "pointercancel"]) {
    addListener(type, () => {
      controller.abort();
      onEnd(type === "pointerup");
    });
  }
}
