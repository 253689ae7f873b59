// The player's commands. An edit applies to the displayed frame (`currentFrame.step`), not to one that is loading.

import { promptText, showNotice } from "./dialogs.js";
import { clamp, isInRanges } from "./format.js";
import { findTrackToExtend, saveBox, saveNewBox } from "./gestures.js";
import { assignGroup, createTrackCommands, guardCommand } from "./track-commands.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const LAYERS = {
  predictions: "Predictions",
  labels: "Labels",
  ids: "Ids",
  model: "The model's uncorrected boxes",
  imported: "Imported labels",
};

export function createPlayerCommands(player) {
  const { session } = player;
  return [
    ...assignGroup("Move", createNavigationCommands(player)),
    ...assignGroup("Find", createSearchCommands(player)),
    ...assignGroup("Boxes", createBoxCommands(player)),
    ...createTrackCommands(session, {
      onEdit: (edit) => player.queue.advanceIfResolved(edit),
      onSubmit: () => player.queue.isAtQuestion && session.select([]),
      getFrameEdit: () => player.queue.isAtQuestion && player.queue.buildConfirmation(),
    }),
    ...assignGroup("Tracks", createIdCommands(session)),
    ...assignGroup("Reviewed frames", createRangeCommands(player)),
    ...assignGroup("View", createViewCommands(player)),
  ];
}

const requireOneTrack = (session, run) =>
  guardCommand(
    () => session.selection.length === 1,
    "Select one track first",
    (keys) => run(session.selection[0], keys),
  );

function createNavigationCommands(player) {
  const { session, playback } = player;
  const seekBy = (offset) => ({ isRepeatable: true, run: () => player.goToStep(session.step + offset) });
  const seekToTrackEnd = (end) =>
    requireOneTrack(session, (track) => player.goToStep(session.tracks.get(track)?.[end] ?? session.step));
  return [
    { id: "play", label: "Play or pause", keys: [" "], run: () => playback.toggle() },
    { id: "next", label: "Next frame", keys: ["ArrowRight"], ...seekBy(1) },
    { id: "previous", label: "Previous frame", keys: ["ArrowLeft"], ...seekBy(-1) },
    { label: "Ten frames forward", keys: ["Shift+ArrowRight"], ...seekBy(10) },
    { label: "Ten frames back", keys: ["Shift+ArrowLeft"], ...seekBy(-10) },
    { label: "First frame", keys: ["Home"], ...seekBy(-Infinity) },
    { label: "Last frame", keys: ["End"], ...seekBy(Infinity) },
    { id: "track-start", label: "First box of the track", keys: ["PageUp"], ...seekToTrackEnd("first") },
    { id: "track-end", label: "Last box of the track", keys: ["PageDown"], ...seekToTrackEnd("last") },
    { id: "speed", label: "Change the speed", keys: ["V"], run: () => playback.changeSpeed() },
  ];
}

function createSearchCommands(player) {
  const { session, queue } = player;
  const seekToNext = (starts, emptyMessage) => {
    const step = starts.find((start) => start > session.step) ?? starts[0];
    return step === undefined ? showNotice(emptyMessage) : player.goToStep(step);
  };
  const getMaxNSteps = () =>
    session.overview.counts
      .map((row) => row.step)
      .filter((step) => step !== null)
      .sort((a, b) => a - b);
  const getUnreviewedSteps = () =>
    [0, ...session.overview.reviewed.map(([, stop]) => stop)].filter(
      (step) => step < session.stepCount && !isInRanges(session.overview.reviewed, step),
    );
  const getDifferingSteps = () => session.overview.differing.map(([start]) => start);
  return [
    { id: "queue-next", label: "Next in the queue", keys: ["N"], run: () => queue.move(1) },
    { label: "Previous in the queue", keys: ["Shift+N"], run: () => queue.move(-1) },
    {
      id: "max-n",
      label: "Next MaxN frame",
      keys: ["M"],
      run: () => seekToNext(getMaxNSteps(), "This sequence has no MaxN frame"),
    },
    {
      label: "Next unreviewed range",
      keys: ["U"],
      run: () => seekToNext(getUnreviewedSteps(), "Every frame is reviewed"),
    },
    {
      id: "differing",
      label: "Next frame where the model differs",
      keys: ["E"],
      run: () => seekToNext(getDifferingSteps(), "The model agrees with every reviewed frame"),
    },
  ];
}

function createBoxCommands({ session, frameView, assistant }) {
  const hasBox = () => session.selection.length === 1 && Boolean(session.findBox(session.selection[0]));
  const requireBox = (run) =>
    guardCommand(hasBox, "Select one box in this frame first", (keys) => run(session.selection[0], keys));
  const createNudge = (modifiers, edges) => ({
    keys: Object.keys(ARROWS).map((arrow) => `${modifiers}+${arrow}`),
    isRepeatable: true,
    ...requireBox((track, keys) => nudgeBox(frameView, track, ARROWS[keys.split("+").at(-1)], edges)),
  });
  const getBounds = () => ({ start: session.range?.[0] ?? 0, stop: session.range?.[1] ?? null });
  return [
    {
      label: "Select the next box",
      keys: ["ArrowDown", "ArrowUp"],
      isRepeatable: true,
      run: (keys) => selectNextBox(frameView, keys),
    },
    {
      label: "Add the next box to the selection",
      keys: ["Shift+ArrowDown", "Shift+ArrowUp"],
      run: (keys) => selectNextBox(frameView, keys),
    },
    {
      label: "Clear the range, or the selection",
      keys: ["Escape"],
      run: () =>
        assistant.isFollowing ? assistant.stopFollowing() : session.range ? session.setRange(null) : session.select([]),
    },
    { id: "click-mode", label: "Click to box: on or off", keys: ["K"], run: () => assistant.toggleClickMode() },
    {
      id: "follow",
      label: "Follow the box forwards, or stop",
      keys: ["F"],
      ignoresDoubleClick: true,
      run: () => (assistant.isFollowing ? assistant.stopFollowing() : assistant.followTrack()),
    },
    { label: "Insert a box", keys: ["B"], run: () => insertBox(frameView) },
    { label: "Move the box (any arrow)", ...createNudge("Mod", [1, 1, 1, 1]) },
    { label: "Resize the box (any arrow)", ...createNudge("Mod+Shift", [0, 0, 1, 1]) },
    {
      id: "delete-box",
      label: "Delete the box",
      keys: ["Delete", "Backspace"],
      ...requireBox((track) => session.edit({ action: "delete_box", track, step: session.currentFrame.step })),
    },
    {
      id: "interpolate",
      label: "Interpolate the track's gaps",
      keys: ["I"],
      ...requireOneTrack(session, (track) => session.edit({ action: "interpolate", track, ...getBounds() })),
    },
  ];
}

function selectNextBox({ session, visibleBoxes }, keys) {
  const tracks = visibleBoxes.toSorted((a, b) => a.corners[0] - b.corners[0]).map((box) => box.track);
  if (keys.endsWith("Up")) tracks.reverse();
  const next = tracks[(tracks.indexOf(session.selection.at(-1)) + 1) % tracks.length];
  if (next) session.select(keys.startsWith("Shift") ? [session.selection[0] ?? next, next] : [next]);
}

/** Repeat the selected track's previous box, or start a new track at the centre of the view. */
function insertBox(frameView) {
  const { session, view } = frameView;
  const track = findTrackToExtend(session);
  const previousBox = session.currentFrame.previousBoxes
    .flatMap((boxes) => boxes.current)
    .find((box) => box.track === track);
  const centredCorners = [-50, 50].flatMap((offset) =>
    frameView.toImage(view.canvasSize.map((side) => side / 2 + offset)),
  );
  saveNewBox(frameView, { track, step: session.currentFrame.step, corners: previousBox?.corners ?? centredCorners });
}

/** Key presses in quick succession produce one edit. The box stops at the edges of the frame. */
function nudgeBox(frameView, track, direction, edges) {
  const { session, view } = frameView;
  const { step } = session.currentFrame;
  const isSameBox = (box) => box?.track === track && box.step === step;
  if (!isSameBox(frameView.draftBox)) session.flushDeferredEdit();
  const from = [...frameView.pendingBoxes, frameView.draftBox].findLast(isSameBox) ?? session.findBox(track);
  const offsets = direction.map((sign, axis) => {
    const [low, high] = [from.corners[axis], from.corners[axis + 2]];
    return clamp((2 * sign) / view.scale, edges[axis] ? -low : low + 1 - high, view.imageSize[axis] - high);
  });
  const corners = from.corners.map((value, index) => value + edges[index] * offsets[index % 2]);
  const draftBox = (frameView.draftBox = { track, step, corners });
  session.deferEdit(() => saveBox(frameView, draftBox));
  frameView.repaint();
}

function createIdCommands(session) {
  const editFromCurrentStep = (edit) => session.edit({ ...edit, step: session.currentFrame.step });
  const requireTwoTracks = (run) =>
    guardCommand(
      () => session.selection.length === 2,
      "Select two tracks, with Shift",
      () => run(session.selection),
    );
  const changeId = (isFromCurrentStep) =>
    requireOneTrack(session, async (track) => {
      const step = isFromCurrentStep ? session.currentFrame.step : 0;
      const text = await promptText(`New id of track ${track}${isFromCurrentStep ? ", from this frame on" : ""}`, {
        hint: "An id that is in use merges the two tracks.",
      });
      if (text && !/^[1-9]\d{0,8}$/.test(text)) showNotice("An id must be a positive integer", "warn");
      else if (text) session.edit({ action: "set_id", tracks: [track], to: Number(text), step });
    });
  return [
    {
      id: "merge-from",
      label: "Merge the second into the first from here",
      keys: ["Shift+J"],
      ...requireTwoTracks(([to, track]) => editFromCurrentStep({ action: "set_id", tracks: [track], to })),
    },
    {
      id: "split",
      label: "Split from here",
      keys: ["S"],
      ...requireOneTrack(session, (track) => editFromCurrentStep({ action: "set_id", tracks: [track] })),
    },
    {
      id: "swap",
      label: "Swap two from here",
      keys: ["W"],
      ...requireTwoTracks((tracks) => editFromCurrentStep({ action: "swap", tracks })),
    },
    { id: "id", label: "Change the id", keys: ["T"], ...changeId(false) },
    { label: "Change the id from here", keys: ["Shift+T"], ...changeId(true) },
  ];
}

function createRangeCommands(player) {
  const { session } = player;
  const editRange = (action) => async () => {
    const [start, stop] = session.range ?? [session.currentFrame.step, session.currentFrame.step + 1];
    if (!(await session.edit({ action, start, stop }))) return;
    session.setRange(null);
    if (action === "review") player.queue.advanceIfResolved({ action });
  };
  const setRangeStart = () =>
    session.setRange([session.step, Math.max(session.step + 1, session.range?.[1] ?? session.stepCount)]);
  const setRangeStop = () => session.setRange([Math.min(session.step, session.range?.[0] ?? 0), session.step + 1]);
  return [
    { id: "range-start", label: "Start the range here", keys: ["["], run: setRangeStart },
    { id: "range-stop", label: "End the range here", keys: ["]"], run: setRangeStop },
    { label: "Select the whole sequence", keys: ["Mod+A"], run: () => session.setRange([0, session.stepCount]) },
    { id: "review", label: "Mark the range or frame as reviewed", keys: ["R"], run: editRange("review") },
    { id: "unreview", label: "Mark it as unreviewed", keys: ["Shift+R"], run: editRange("unreview") },
    { id: "take", label: "Make its imported labels editable", keys: ["L"], run: editRange("take_imported") },
  ];
}

function createViewCommands({ session, frameView, timeline }) {
  const toggleLayer = (layer) => () => {
    session.layers[layer] = !session.layers[layer];
    session.emit("layers");
  };
  const layerCommands = Object.entries(LAYERS).map(([id, label]) => ({ id, label, run: toggleLayer(id) }));
  const toggleZoom = (key) => {
    const box = key === "Z" && frameView.zoom === 1 && session.findBox(session.selection[0]);
    return box ? frameView.zoomTo(box.corners) : frameView.zoomBy(0);
  };
  return [
    ...layerCommands.map((command, index) => ({ ...command, keys: [String(index + 1)] })),
    { label: "Zoom in", keys: ["+", "="], isRepeatable: true, run: () => frameView.zoomBy(1.4) },
    { label: "Zoom out", keys: ["-"], isRepeatable: true, run: () => frameView.zoomBy(1 / 1.4) },
    { label: "Zoom to the box, or back out", keys: ["Z", "0"], run: toggleZoom },
    { label: "Zoom the timeline in", keys: ["."], isRepeatable: true, run: () => timeline.zoomBy(2) },
    { label: "Zoom the timeline out", keys: [","], isRepeatable: true, run: () => timeline.zoomBy(0.5) },
  ];
}
