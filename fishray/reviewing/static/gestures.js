// Selecting, drawing, moving and resizing boxes with the pointer; zooming and panning.

import { getPointerPosition, trackDrag } from "./dom.js";

const EDGE_TOLERANCE_PX = 7;
const MIN_DRAG_PX = 4;
const ALL_EDGES = [true, true, true, true];

export const GESTURES = [
  ["Select; add to the selection", "click; Shift+click"],
  ["Move or resize a box", "drag it, or its edge"],
  ["Draw a box", "drag; Alt+drag over another"],
  ["Box an animal, with click to box on", "click it"],
  ["Zoom the image or timeline", "wheel"],
  ["Pan", "right-drag"],
  ["Select a range", "Shift+drag the timeline"],
];

/** Returns the id of the only selected track if it is not deleted and has no box in this frame; otherwise null. */
export function findTrackToExtend(session) {
  const [track, secondTrack] = session.selection;
  const isDeleted = session.tracks.get(track)?.state === "deleted";
  return track && !secondTrack && !session.findBox(track) && !isDeleted ? track : null;
}

/** `draftBox` stays visible until the saved box has been loaded. `track` is an id or a `session.newTrack`. */
export async function saveBox(frameView, draftBox, track = draftBox.track) {
  if (frameView.draftBox === draftBox) frameView.draftBox = null;
  frameView.pendingBoxes.add(draftBox);
  frameView.repaint();
  await frameView.session.edit({ action: "set_box", step: draftBox.step, box: draftBox.corners, track });
  frameView.pendingBoxes.delete(draftBox);
  frameView.repaint();
}

/** Extend the selected track, or the one whose first box is still being saved; otherwise start a track. */
export async function saveNewBox(frameView, draftBox) {
  const { session } = frameView;
  if (draftBox.track && draftBox.track !== session.newTrack?.id) return saveBox(frameView, draftBox);
  if (!session.newTrack || session.newTrack.steps.has(draftBox.step)) {
    session.select([]);
    session.newTrack = { id: null, steps: new Set() };
  }
  const { newTrack } = session;
  newTrack.steps.add(draftBox.step);
  await saveBox(frameView, draftBox, newTrack);
  if (session.newTrack === newTrack && !frameView.pendingBoxes.size) session.newTrack = null;
}

export function attachGestures(frameView, assistant, onPointerDown) {
  const { canvas, session } = frameView;
  canvas.onpointermove = (event) => event.buttons || updateHover(frameView, getPointerPosition(canvas, event));
  canvas.onpointerleave = () => updateHover(frameView, [-1e6, -1e6]);
  canvas.onpointerdown = (event) => {
    if (!session.currentFrame) return;
    const point = getPointerPosition(canvas, event);
    const [imagePoint, hit] = [frameView.toImage(point), event.altKey ? null : findHit(frameView, point)];
    if (event.button !== 0) return trackDrag(canvas, event, (pointer) => frameView.alignPoint(imagePoint, pointer));
    onPointerDown();
    session.flushDeferredEdit();
    if (event.shiftKey) return hit && session.toggleTrack(hit.box.track);
    if (hit) session.select([hit.box.track]);
    const newBox = {
      box: { track: findTrackToExtend(session), corners: [...imagePoint, ...imagePoint] },
      edges: [false, false, true, true],
    };
    const onClick = () =>
      assistant.isEnabled ? assistant.segmentPoint(imagePoint, newBox.box.track) : session.select([]);
    dragBox(frameView, event, hit ?? newBox, hit ? saveBox : saveNewBox, () => hit || onClick());
  };
}

function dragBox(frameView, event, { box, edges }, onSave, onClick) {
  const start = getPointerPosition(frameView.canvas, event);
  const [{ step }, { scale }] = [frameView.session.currentFrame, frameView.view];
  const from = frameView.toImage(start);
  let draftBox = null;
  const onMove = (point) => {
    if (!draftBox && Math.hypot(point[0] - start[0], point[1] - start[1]) < MIN_DRAG_PX) return;
    const to = frameView.toImage(point);
    const [x1, y1, x2, y2] = box.corners.map(
      (value, index) => value + edges[index] * (to[index % 2] - from[index % 2]),
    );
    const corners = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
    frameView.draftBox = draftBox = { track: box.track, step, corners };
    frameView.repaint();
  };
  trackDrag(frameView.canvas, event, onMove, (isReleased) => {
    if (!draftBox) return onClick();
    const [x1, y1, x2, y2] = draftBox.corners;
    if (isReleased && Math.min(x2 - x1, y2 - y1) * scale >= MIN_DRAG_PX) return onSave(frameView, draftBox);
    frameView.draftBox = null;
    frameView.repaint();
  });
}

/** Hit test: edges of selected boxes have priority, then the smallest box, so that nested boxes are selectable. */
function findHit(frameView, [x, y]) {
  const view = frameView.view;
  const boxes = frameView.visibleBoxes.map((box) => ({ box, corners: frameView.toScreen(box.corners, view) }));
  const containsPoint = ([x1, y1, x2, y2], margin) =>
    x > x1 - margin && x < x2 + margin && y > y1 - margin && y < y2 + margin;
  const getArea = ({ corners: [x1, y1, x2, y2] }) => (x2 - x1) * (y2 - y1);
  for (const { box, corners } of boxes) {
    if (!frameView.session.selection.includes(box.track) || !containsPoint(corners, EDGE_TOLERANCE_PX)) continue;
    const [x1, y1, x2, y2] = corners;
    const [toleranceX, toleranceY] = [x2 - x1, y2 - y1].map((side) => Math.min(EDGE_TOLERANCE_PX, side / 4));
    const edges = [x < x1 + toleranceX, y < y1 + toleranceY, x > x2 - toleranceX, y > y2 - toleranceY];
    if (edges.includes(true)) return { box, edges };
  }
  const [smallest] = boxes.filter(({ corners }) => containsPoint(corners, 2)).sort((a, b) => getArea(a) - getArea(b));
  return smallest && { box: smallest.box, edges: ALL_EDGES };
}

function updateHover(frameView, point) {
  const hit = frameView.session.currentFrame && findHit(frameView, point);
  const [west, north, east, south] = hit?.edges ?? [];
  const direction = `${north ? "n" : south ? "s" : ""}${west ? "w" : east ? "e" : ""}`;
  frameView.canvas.style.cursor = !hit ? "crosshair" : hit.edges === ALL_EDGES ? "move" : `${direction}-resize`;
  if (frameView.hoveredTrack === hit?.box.track) return;
  frameView.hoveredTrack = hit?.box.track;
  frameView.repaint();
}
