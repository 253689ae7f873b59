// The player's side panel: counts, selection and review queue.

import { createTableHead, createTrackChip, el, setChildren } from "./dom.js";
import { describeTrack, formatClassName, formatCount, formatNumber, formatPercent, formatTime } from "./format.js";
import { renderStatusBadge, STATUSES } from "./navigation.js";

const STATES = {
  open: ["unchecked", "muted"],
  accepted: ["accepted", "good"],
  deleted: ["deleted", "bad"],
  scenery: ["scenery", "warn"],
};
const COUNT_HEADINGS = ["MaxN", "Tracks", "Mean"];
const MAX_CHIPS = 8;

export function createPanel(player) {
  const { session, queue } = player;
  const [counts, selection, heading] = [el("section.counts"), el("section.selection"), el("header")];
  const updateCounts = () => {
    setChildren(counts, renderCounts(player));
    setChildren(
      heading,
      el("h2", "Check first"),
      el("span.badge.muted", formatNumber(session.overview.queue.length)),
      player.createButton("queue-next", "Next"),
    );
    queue.render();
  };
  const countSelectedBoxes = () => session.selection.filter((track) => session.findBox(track)).length;
  let selectedBoxCount;
  const updateSelection = () => {
    selectedBoxCount = countSelectedBoxes();
    setChildren(selection, renderSelection(player));
  };
  session.on("overview", updateCounts);
  session.on("counts", () => setChildren(counts, renderCounts(player)));
  session.on("overview selection assistant", updateSelection);
  session.on("frame", () => selectedBoxCount === countSelectedBoxes() || updateSelection());
  updateCounts();
  updateSelection();
  return el("aside.panel", counts, selection, el("section.queue-section", heading, queue.element));
}

function renderCounts(player) {
  const { overview, layout, name } = player.session;
  const deployments = [...Map.groupBy(overview.counts, (row) => row.deployment)];
  const renderRow = (count) =>
    el(
      count.step === null ? "tr" : "tr.link",
      {
        onclick: () => count.step === null || player.goToStep(count.step),
        title: count.max_n ? `MaxN is in frame ${count.max_n_frame} of ${count.max_n_video_id}` : "",
      },
      el("td", { title: formatClassName(count.class_name) }, formatClassName(count.class_name)),
      el(
        `td.number.max-n.${count.review_status}`,
        { title: STATUSES[count.review_status].label },
        formatNumber(count.max_n),
      ),
      el("td.number.track-count", formatNumber(count.track_count)),
      el("td.number", count.mean_count?.toFixed(2) ?? "–"),
    );
  const renderDeployment = ([deployment, rows]) => {
    const nonzeroRows = rows.filter((count) => count.max_n);
    const zeroRow = rows.length > 1 ? { ...rows[0], class_name: "any class" } : rows[0];
    return el(
      "tbody",
      deployment !== name && el("tr", el("th", { colSpan: 4 }, deployment)),
      (nonzeroRows.length ? nonzeroRows : [zeroRow]).map(renderRow),
    );
  };
  return [
    el("header", el("h2", "Counts"), renderStatusBadge(overview.status), player.createButton("max-n", "MaxN")),
    el(
      ".scroll",
      el("table", createTableHead(["Class", ...COUNT_HEADINGS], COUNT_HEADINGS), deployments.map(renderDeployment)),
    ),
    !layout.isCounted && el("p.muted", "This camera is not used for its deployment's counts."),
    overview.counts[0].source === "labels" &&
      el("p.muted", "Counted from labels, so only reviewed or imported frames count."),
    renderDisagreement(overview.disagreement),
  ];
}

export function describeErrors(disagreement) {
  const errors = [
    [disagreement.missed, "missed box", "missed boxes"],
    [disagreement.false_boxes, "false box", "false boxes"],
    [disagreement.wrong_classes, "wrong class", "wrong classes"],
    [disagreement.id_switches, "id switch", "id switches"],
  ];
  return errors
    .filter(([count]) => count)
    .map((error) => formatCount(...error))
    .join(", ");
}

function renderDisagreement(disagreement) {
  if (!disagreement.frames) return null;
  const frames = formatCount(disagreement.frames, "reviewed frame");
  if (!disagreement.differing_frames) return el("p.muted", `The model agrees with you in ${frames}.`);
  return el(
    "p.muted",
    "The model differs in ",
    el("b.warn", formatPercent(disagreement.differing_frames, disagreement.frames)),
    ` of ${frames}: ${describeErrors(disagreement)}.`,
  );
}

function renderSelection(player) {
  const { session } = player;
  const tracks = session.selection.map((id) => session.tracks.get(id)).filter(Boolean);
  if (!tracks.length) {
    const hints = [
      "Click a box to select its track.",
      player.assistant.isEnabled
        ? "Click an animal to box it; F follows it."
        : "Drag on the image to add a missed animal.",
      "Shift+click a second box to swap or merge.",
    ];
    const items = hints.map((hint) => el("li", hint));
    return [el("header", el("h2", "Selection")), el("ul.hints.muted", items)];
  }
  const chips = tracks.slice(0, MAX_CHIPS).map(({ id }) => createTrackChip(id));
  const [track, isSingle] = [tracks[0], tracks.length === 1];
  const [state, badgeClass] = STATES[track.state];
  const { times } = session.layout;
  const interval = `${formatTime(times[track.first], 1)}–${formatTime(times[track.last], 1)}`;
  const details = describeTrack(track, formatClassName(track.className), interval);
  const trackActions = isSingle
    ? { split: "Split here", id: "Change id", interpolate: "Interpolate", "delete-box": "Delete box" }
    : { swap: "Swap here", merge: "Merge" };
  const actions = {
    accept: track.state === "deleted" ? "Restore" : "Accept",
    delete: "Delete",
    class: "Class",
    ...trackActions,
  };
  return [
    el("header", el("h2", isSingle ? "Track" : "Tracks"), chips, isSingle && el(`span.badge.${badgeClass}`, state)),
    el("p.muted.details", isSingle ? details : `${formatCount(tracks.length, "track")} selected`),
    el(
      ".actions",
      Object.entries(actions).map(([id, label]) => player.createButton(id, label)),
    ),
  ];
}
