// The start screen: all deployments, and each model's disagreement with the reviewed frames.

import { getJson } from "./api.js";
import { showNotice, showShortcuts } from "./dialogs.js";
import { createTableHead, el, setChildren } from "./dom.js";
import {
  clamp,
  foldName,
  formatClassName,
  formatCount,
  formatDuration,
  formatNumber,
  formatPercent,
  formatTime,
} from "./format.js";
import { createButton } from "./keys.js";
import { renderNavigation, renderStatusBadge, STATUSES } from "./navigation.js";
import { describeErrors } from "./panel.js";
import { buildRouteHash } from "./route.js";
import { assignGroup } from "./track-commands.js";

const MAX_ROWS = 300;
const MAX_CLASSES = 2;
const VIDEO_BADGES = { partial: "partly analysed", pending: "not analysed", failed: "failed", missing: "no video" };
// Each column's key sorts in ascending order. The server lists the deployments by name.
const COLUMNS = {
  Deployment: () => 0,
  Review: (row) => Object.keys(STATUSES).indexOf(row.status),
  Need: (row) => -row.priority,
  MaxN: (row) => -Math.max(0, ...row.counts.map((count) => count.max_n)),
  Length: (row) => -row.duration,
  "Model differs": (row) => (row.disagreement ? -row.disagreement.differing_frames / row.disagreement.frames : 1),
};
const NUMERIC_COLUMNS = ["Need", "Length", "Model differs"];

export class DeploymentList {
  #search = el("input", {
    type: "search",
    placeholder: "Find a deployment, class or status",
    "aria-label": "Find",
    oninput: () => this.#renderRows(),
  });
  #summary = el("");
  #head = el("tr");
  #rows = el("tbody");
  #rounds = el("");
  #order = { column: "Need", isReversed: false };
  #cursor = -1;
  #timer;
  commands = assignGroup("Deployments", [
    { id: "queue", label: "Start the queue", keys: ["N"], run: () => (location.hash = "queue") },
    {
      label: "Next, or previous with ↑",
      keys: ["ArrowDown", "ArrowUp"],
      isRepeatable: true,
      run: (key) => this.#moveCursor(key === "ArrowUp" ? -1 : 1),
    },
    { label: "Open", keys: ["Enter"], run: () => this.#rows.children[Math.max(0, this.#cursor)]?.click() },
    { label: "Find", keys: ["/"], run: () => this.#search.focus() },
    {
      id: "help",
      label: "Show the shortcuts",
      keys: ["?"],
      run: () => showShortcuts(this.commands, [["Open; sort", "click a row; a heading"]]),
    },
  ]);

  constructor() {
    this.#search.addEventListener("keydown", (event) => {
      if (!["Escape", "Enter", "ArrowDown"].includes(event.key)) return;
      this.#search.blur();
      this.#moveCursor(-Infinity);
    });
    const table = el("table.deployments", el("thead", this.#head), this.#rows);
    const deployments = el("section.card", el("header", el("h2", "Deployments"), this.#search), el(".scroll", table));
    this.element = el(
      ".workspace",
      renderNavigation("deployments", createButton(this.commands, "help", "Keys")),
      el("main.list", el(".column", this.#summary, deployments, this.#rounds)),
    );
  }

  /** This request triggers a table refresh on the server; poll while `isPending`. */
  async load() {
    this.listing = await getJson("deployments");
    this.#renderSummary();
    this.#renderRows();
    setChildren(this.#rounds, this.listing.rounds.length > 0 && renderRounds(this.listing.rounds));
    const reload = () => this.element.isConnected && this.load().catch((error) => showNotice(error.message, "bad"));
    if (this.listing.isPending) this.#timer = setTimeout(reload, 400);
  }

  deactivate() {
    clearTimeout(this.#timer);
  }

  #moveCursor(offset) {
    this.#rows.children[this.#cursor]?.classList.remove("active");
    this.#cursor = clamp(this.#cursor + offset, 0, this.#rows.children.length - 1);
    this.#rows.children[this.#cursor]?.classList.add("active");
    this.#rows.children[this.#cursor]?.scrollIntoView({ block: "nearest" });
  }

  #renderSummary() {
    const { directory, deployments, work, isPending, staleReason } = this.listing;
    const duration = deployments.reduce((total, row) => total + row.duration, 0);
    const renderStatus = ([status, { label, style }]) => {
      const count = deployments.filter((row) => row.status === status).length;
      return el(".card", el(`b.${style}`, formatNumber(count)), el("span.muted", label));
    };
    const workLeft = work.questions
      ? [
          el("b", `about ${formatDuration(work.seconds)}`),
          el("span.muted", `${formatCount(work.questions, "question")} left`),
        ]
      : [el("b", "No questions"), el("span.muted", "left in the queue")];
    setChildren(
      this.#summary,
      el("h1", directory.split("/").at(-1), isPending && el("span.badge.muted", "updating the tables…")),
      el(
        "p.muted.directory",
        `${directory} · ${formatCount(deployments.length, "deployment")} · ${formatTime(duration)} of video`,
      ),
      staleReason && el("p.stale.warn", `Every edit is saved, but ${staleReason}.`),
      el(
        ".statistics",
        Object.entries(STATUSES).map(renderStatus),
        el(
          ".card.next",
          el("", workLeft),
          work.questions > 0 && createButton(this.commands, "queue", "Start the queue", { variant: "primary" }),
        ),
      ),
    );
  }

  #renderHeading(column) {
    const [isSorted, { isReversed }] = [column === this.#order.column, this.#order];
    const onclick = () => {
      this.#order = { column, isReversed: isSorted && !isReversed };
      this.#renderRows();
    };
    const button = el("button", { onclick }, column, isSorted && (isReversed ? " ↑" : " ↓"));
    return el(NUMERIC_COLUMNS.includes(column) ? "th.number" : "th", button);
  }

  #renderRows() {
    const [searchText, getKey] = [foldName(this.#search.value), COLUMNS[this.#order.column]];
    const getSearchTerms = (row) => [
      row.name,
      row.status,
      STATUSES[row.status].label,
      VIDEO_BADGES[row.videoStatus] ?? "",
      ...row.sequences.map((sequence) => sequence.name),
      ...row.counts.map((count) => formatClassName(count.class_name)),
    ];
    const matches = this.listing.deployments
      .filter((row) => !searchText || getSearchTerms(row).some((name) => foldName(name).includes(searchText)))
      .sort((a, b) => getKey(a) - getKey(b));
    if (this.#order.isReversed) matches.reverse();
    const note = !matches.length
      ? "No deployment matches."
      : matches.length > MAX_ROWS && `${formatNumber(matches.length - MAX_ROWS)} more; search or sort to find them.`;
    setChildren(
      this.#head,
      Object.keys(COLUMNS).map((column) => this.#renderHeading(column)),
    );
    setChildren(
      this.#rows,
      matches.slice(0, MAX_ROWS).map(renderDeploymentRow),
      note && el("tr", el("td.muted", { colSpan: Object.keys(COLUMNS).length }, note)),
    );
    this.#rows.children[this.#cursor]?.classList.add("active");
  }
}

function renderDeploymentRow(row) {
  const { disagreement, sequences } = row;
  const counts = row.counts.toSorted((a, b) => b.max_n - a.max_n);
  const renderCount = (count) => el("span.peak", el("b", count.max_n), ` ${formatClassName(count.class_name)}`);
  const getHash = ({ name, startTime }) => `${buildRouteHash(name)}${startTime ? `&time=${startTime}` : ""}`;
  const renderLink = (sequence, text) => (sequence?.isReady ? el("a", { href: getHash(sequence) }, text) : text);
  const first = sequences.find((sequence) => sequence.isReady);
  const otherNames = sequences.length === 1 && sequences[0].name === row.name ? [] : sequences;
  const badge = VIDEO_BADGES[row.videoStatus] ?? (!first && "no tracks");
  return el(
    first ? "tr.link" : "tr",
    { onclick: (event) => first && !event.target.closest("a") && (location.hash = getHash(first)) },
    el(
      "td.name",
      renderLink(first, row.name),
      badge && el(`span.badge.${row.error ? "bad" : "muted"}`, badge),
      el(
        "small.muted",
        otherNames.map((sequence, index) => [index > 0 && ", ", renderLink(sequence, sequence.name)]),
      ),
      row.error && el("small.muted", row.error),
    ),
    el("td", renderStatusBadge(row.status)),
    el("td.number", row.questions ? formatCount(row.questions, "question") : el("span.muted", "–")),
    el(
      "td.peaks",
      { title: counts.map((count) => `${count.max_n} ${formatClassName(count.class_name)}`).join("\n") },
      counts.length
        ? counts.slice(0, MAX_CLASSES).map(renderCount)
        : el("span.muted", row.isCounted ? "none seen" : "–"),
      counts.length > MAX_CLASSES && el("span.muted", `+${counts.length - MAX_CLASSES}`),
    ),
    el("td.number", row.duration ? formatTime(row.duration) : "–"),
    el(
      "td.number",
      { title: disagreement ? describeErrors(disagreement) : "" },
      disagreement
        ? `${formatNumber(disagreement.differing_frames)} of ${formatCount(disagreement.frames, "frame")}`
        : el("span.muted", "–"),
    ),
  );
}

function renderRounds(rows) {
  const renderRate = (count, row) =>
    el("td.number", { title: formatNumber(count) }, row.labels ? ((100 * count) / row.labels).toFixed(1) : "–");
  const renderRound = (row) =>
    el(
      "tr",
      el("td", row.round),
      el("td.name", row.model),
      el("td.number", formatNumber(row.frames)),
      el(
        "td",
        el(
          "span.progress",
          el("progress.differing", { value: row.differing_frames / row.frames }),
          formatPercent(row.differing_frames, row.frames),
        ),
      ),
      [row.missed, row.false_boxes, row.wrong_classes, row.id_switches].map((count) => renderRate(count, row)),
    );
  const errorLabels = ["Missed", "False", "Wrong class", "Id switches"];
  const labels = ["Round", "Model", "Reviewed frames", "Frames that differ", ...errorLabels];
  const head = createTableHead(labels, ["Reviewed frames", ...errorLabels]);
  return el(
    "section.card.rounds",
    el("header", el("h2", "The model against your labels")),
    el(".scroll", el("table", head, el("tbody", rows.map(renderRound)))),
    el(
      "p.muted",
      "Errors are per 100 labelled boxes. Stop retraining when a new round no longer lowers them on frames that it was not trained on.",
    ),
  );
}
