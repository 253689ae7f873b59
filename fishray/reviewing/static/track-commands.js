// Commands shared by the player and the gallery: track edits, undo and redo.

import { promptText, showNotice } from "./dialogs.js";
import { formatCount } from "./format.js";

/** Call `run` only if `isEnabled()`; otherwise show `disabledMessage`. */
export function guardCommand(isEnabled, disabledMessage, run) {
  const runIfEnabled = (keys) => (isEnabled() ? run(keys) : showNotice(disabledMessage, "warn"));
  return { isEnabled, ignoresDoubleClick: true, run: runIfEnabled };
}

export const assignGroup = (group, commands) => commands.map((command) => ({ group, ...command }));

/** `onSubmit` is called when an edit is made, and `onEdit` when it is saved. Unless `shouldRestore()`, accepting
 * several tracks leaves out deleted ones and scenery. `getFrameEdit()` resolves to the edit that accepts the whole frame, if
 * that is what is being asked. */
export function createTrackCommands(session, { onSubmit, onEdit, shouldRestore, getFrameEdit }) {
  const submitEdit = async (edit) => {
    if (!edit) return;
    const result = session.edit(edit);
    onSubmit?.();
    if (await result) onEdit?.(edit);
  };
  const requireTracks = (buildEdit) =>
    guardCommand(
      () => session.selection.length > 0,
      "Select a track first: click its box",
      async () => submitEdit(await buildEdit(session.selection)),
    );
  const buildAcceptEdit = (selection) => {
    const isRestoring = selection.length === 1 || shouldRestore?.();
    const states = isRestoring ? ["open", "deleted", "scenery"] : ["open"];
    const tracks = selection.filter((track) => states.includes(session.tracks.get(track)?.state ?? "open"));
    return tracks.length ? { action: "accept", tracks } : showNotice("No selected track is left to accept");
  };
  const acceptCommand = requireTracks(buildAcceptEdit);
  const isRestoringTrack = () =>
    session.selection.some((id) => ["deleted", "scenery"].includes(session.tracks.get(id)?.state));
  const hasMultipleTracks = () => session.selection.length > 1;
  return assignGroup("Tracks", [
    {
      id: "accept",
      label: "Accept or restore; confirm a MaxN question",
      keys: ["A"],
      ...acceptCommand,
      run: async (keys) => {
        const frameEdit = !isRestoringTrack() && getFrameEdit?.();
        return frameEdit ? submitEdit(await frameEdit) : acceptCommand.run(keys);
      },
    },
    {
      id: "delete",
      label: "Delete as a false positive",
      keys: ["X", "Shift+Delete", "Shift+Backspace"],
      ...requireTracks((tracks) => ({ action: "delete_tracks", tracks })),
    },
    {
      id: "class",
      label: "Set the class",
      keys: ["C"],
      ...requireTracks((tracks) => promptClassEdit(session, tracks)),
    },
    {
      id: "merge",
      label: "Merge the selected tracks",
      keys: ["J"],
      ...guardCommand(hasMultipleTracks, "Select two or more tracks, with Shift", () =>
        submitEdit(buildMerge(session)),
      ),
    },
  ]);
}

export function createHistoryCommands(session) {
  return [
    {
      id: "undo",
      label: "Undo",
      keys: ["Mod+Z"],
      isEnabled: () => Boolean(session.overview.undo),
      run: () => session.edit({ action: "undo" }),
    },
    {
      id: "redo",
      label: "Redo",
      keys: ["Mod+Shift+Z", "Mod+Y"],
      isEnabled: () => Boolean(session.overview.redo),
      run: () => session.edit({ action: "redo" }),
    },
  ];
}

/** The merged track keeps the id of the earliest track. */
function buildMerge(session) {
  const tracks = session.selection.toSorted((a, b) => session.tracks.get(a).first - session.tracks.get(b).first);
  return { action: "set_id", tracks, to: tracks[0] };
}

async function promptClassEdit(session, tracks) {
  const getCheckedName = (track) => (track?.state === "accepted" ? track.className : null);
  const names = new Set(tracks.map((id) => getCheckedName(session.tracks.get(id))));
  const title = `Class of ${tracks.length > 1 ? formatCount(tracks.length, "track") : `track ${tracks[0]}`}`;
  const name = await promptText(title, {
    choices: session.overview.classNames,
    current: names.size === 1 ? [...names][0] : null,
    hint: "Type part of a name, or a new one. Enter sets the highlighted name.",
  });
  return name && { action: "set_class", tracks, class_name: name };
}
