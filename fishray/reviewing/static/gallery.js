// The gallery: one crop per track, for accepting or deleting tracks in bulk.

import { buildUrl } from "./api.js";
import { createIcon, createTrackChip, el, setChildren } from "./dom.js";
import { clamp, describeTrack, formatClassName, formatCount, formatNumber, formatTime } from "./format.js";
import { createButton } from "./keys.js";
import { assignGroup, createTrackCommands } from "./track-commands.js";

const PAGE_SIZE = 48;
const MAX_CACHED_CROPS = 500;
const FILTERS = { open: "To check", accepted: "Accepted", deleted: "Deleted", scenery: "Scenery", all: "All" };
const BADGE_STYLES = { accepted: "good", deleted: "bad", scenery: "warn" };
const SORT_KEYS = {
  "Earliest first": (track) => track.first,
  "Lowest score first": (track) => track.score,
  "Shortest first": (track) => track.boxes,
};

export class Gallery {
  gestures = [
    ["Select; select a range", "click; Shift+click"],
    ["Open in the player", "double-click"],
  ];
  #filter = "open";
  #order = Object.keys(SORT_KEYS)[0];
  #className = "";
  #pageStart = 0; // index of the page's first track among those that match the filter
  #cursor = 0;
  #crops = new Map();
  #isLoading = false;
  #pageTracks = [];
  #matchCount = 0;
  #toolbar = el(".gallery-bar");
  #grid = el(".tiles");
  #actions = el(".gallery-actions");
  element = el("main.gallery", this.#toolbar, el(".scroll", this.#grid), this.#actions);

  constructor(session, openPlayer) {
    Object.assign(this, { session, openPlayer });
    this.commands = [
      ...assignGroup("Gallery", this.#createCommands()),
      ...createTrackCommands(session, {
        onSubmit: () => session.select([]),
        shouldRestore: () => ["deleted", "scenery"].includes(this.#filter),
      }),
    ];
    session.on("overview", () => this.element.isConnected && this.#render());
    session.on("selection", () => this.element.isConnected && this.#renderSelection());
  }

  /** Clears the selection: it may contain tracks on another page, which a shortcut would edit while invisible. */
  activate() {
    this.#pageTracks = [];
    this.#render();
    this.session.select([]);
  }

  deactivate() {}

  #createCommands() {
    const { session } = this;
    const countColumns = () => getComputedStyle(this.#grid).gridTemplateColumns.split(" ").length;
    const moveCursor = (keys) => {
      const offset = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: countColumns(), ArrowUp: -countColumns() }[keys];
      this.#cursor = clamp(this.#cursor + offset, 0, this.#pageTracks.length - 1);
      this.#renderSelection();
      this.#grid.children[this.#cursor]?.scrollIntoView({ block: "nearest" });
    };
    const withCursorTrack = (run) => () => this.#pageTracks[this.#cursor] && run(this.#pageTracks[this.#cursor]);
    const getNextStart = () => this.#pageStart + this.#pageTracks.length;
    const getNext = (names, name) => names[(names.indexOf(name) + 1) % names.length];
    return [
      {
        label: "Move (any arrow)",
        keys: ["ArrowRight", "ArrowLeft", "ArrowDown", "ArrowUp"],
        isRepeatable: true,
        run: moveCursor,
      },
      { label: "Select or deselect", keys: [" "], run: withCursorTrack((track) => session.toggleTrack(track.id)) },
      {
        id: "all",
        label: "Select the page",
        keys: ["Mod+A"],
        run: () => session.select(this.#pageTracks.map((track) => track.id)),
      },
      { label: "Clear the selection", keys: ["Escape"], run: () => session.select([]) },
      { label: "Open in the player", keys: ["Enter"], run: withCursorTrack((track) => this.#openTrack(track)) },
      {
        id: "next",
        label: "Next page",
        keys: ["PageDown"],
        run: () => getNextStart() < this.#matchCount && this.#showPage(getNextStart()),
      },
      {
        id: "previous",
        label: "Previous page",
        keys: ["PageUp"],
        run: () => this.#showPage(this.#pageStart - PAGE_SIZE),
      },
      {
        label: "Next filter",
        keys: ["F"],
        run: () => this.#showPage(0, (this.#filter = getNext(Object.keys(FILTERS), this.#filter))),
      },
      {
        label: "Next sort order",
        keys: ["O"],
        run: () => this.#showPage(0, (this.#order = getNext(Object.keys(SORT_KEYS), this.#order))),
      },
    ];
  }

  #createButton(id, content, options) {
    return createButton(this.commands, id, content, options);
  }

  #showPage(start) {
    [this.#pageStart, this.#cursor] = [Math.max(0, start), 0];
    this.activate();
    this.#grid.parentElement.scrollTop = 0;
  }

  #openTrack(track) {
    this.session.select([track.id]);
    this.session.step = track.first;
    this.openPlayer();
  }

  #filterTracks(filter) {
    const isMatch = (track) =>
      [track.state, "all"].includes(filter) && ["", formatClassName(track.className)].includes(this.#className);
    return this.session.overview.tracks.filter(isMatch);
  }

  #render() {
    const getSortKey = SORT_KEYS[this.#order];
    const tracks = this.#filterTracks(this.#filter).sort((a, b) => getSortKey(a) - getSortKey(b));
    if (this.#pageStart >= tracks.length) this.#pageStart = Math.max(0, tracks.length - PAGE_SIZE);
    const pageIds = new Set(this.#pageTracks.map((track) => track.id));
    // Do not refill a partly processed page: a track that moved up could be accepted without being inspected.
    const remaining = tracks.filter((track) => pageIds.has(track.id));
    const isRefilled = !remaining.length || tracks.length > this.#matchCount;
    this.#pageTracks = isRefilled ? tracks.slice(this.#pageStart, this.#pageStart + PAGE_SIZE) : remaining;
    this.#matchCount = tracks.length;
    this.#cursor = clamp(this.#cursor, 0, Math.max(0, this.#pageTracks.length - 1));
    this.#renderToolbar(tracks.length);
    const emptyMessage = this.#filter === "open" ? "No track is left to check." : "No track matches this filter.";
    setChildren(
      this.#grid,
      this.#pageTracks.map((track, index) => this.#renderTile(track, index)),
      !tracks.length && el("p.empty.muted", emptyMessage),
    );
    // An action must touch only what is visibly selected.
    this.session.select(this.session.selection.filter((id) => this.#pageTracks.some((track) => track.id === id)));
    this.#renderSelection();
    this.#loadCrops();
  }

  #renderToolbar(total) {
    const renderFilter = ([id, label]) =>
      el(
        id === this.#filter ? "button.active" : "button.inactive",
        { onclick: () => this.#showPage(0, (this.#filter = id)) },
        label,
        el("span.muted", formatNumber(this.#filterTracks(id).length)),
      );
    const renderSelect = (options, selectedValue, onSelect) =>
      el(
        "select",
        { onchange: (event) => this.#showPage(0, onSelect(event.target.value)) },
        options.map((value) => el("option", { value, selected: value === selectedValue }, value || "All classes")),
      );
    const trackClasses = this.session.overview.tracks.map((track) => formatClassName(track.className));
    const classes = [...new Set([this.#className, "", ...trackClasses])].sort();
    const first = this.#pageStart;
    const last = first + this.#pageTracks.length;
    const pages = [
      this.#createButton("previous", createIcon("previous"), { showShortcut: false }),
      el("span.muted", `${formatNumber(first + 1)}–${formatNumber(last)} of ${formatNumber(total)}`),
      this.#createButton("next", createIcon("next"), { showShortcut: false }),
    ];
    setChildren(
      this.#toolbar,
      el(".group", Object.entries(FILTERS).map(renderFilter)),
      classes.length > 2 && renderSelect(classes, this.#className, (name) => (this.#className = name)),
      renderSelect(Object.keys(SORT_KEYS), this.#order, (name) => (this.#order = name)),
      total > this.#pageTracks.length && el(".group.pages", pages),
    );
  }

  #renderTile(track, index) {
    const { session } = this;
    const onclick = (event) => {
      const [from, to] = [this.#cursor, index].sort((a, b) => a - b);
      this.#cursor = index;
      const rangeIds = this.#pageTracks.slice(from, to + 1).map(({ id }) => id);
      if (event.shiftKey) session.select([...session.selection, ...rangeIds]);
      else session.toggleTrack(track.id);
    };
    return el(
      `figure.tile.${track.state}`,
      { onclick, ondblclick: () => this.#openTrack(track), "data-track": track.id },
      el(".crop", this.#getCropImage(track), el("span.checkmark", createIcon("check"))),
      el(
        "figcaption",
        el(
          "",
          createTrackChip(track.id),
          el("b", { title: formatClassName(track.className) }, formatClassName(track.className)),
          track.state !== "open" && el(`span.badge.${BADGE_STYLES[track.state]}`, track.state),
        ),
        el("span.muted", describeTrack(track, formatTime(session.layout.times[track.first]))),
      ),
    );
  }

  #renderSelection() {
    const { selection } = this.session;
    this.#pageTracks.forEach((track, index) => {
      this.#grid.children[index].classList.toggle("selected", selection.includes(track.id));
      this.#grid.children[index].classList.toggle("cursor", index === this.#cursor);
    });
    setChildren(
      this.#actions,
      el("b", selection.length ? `${formatCount(selection.length, "track")} selected` : "Click tracks to select them"),
      this.#createButton("all", "Select the page"),
      el(
        ".group",
        this.#createButton("accept", this.#filter === "deleted" ? "Restore" : "Accept", { variant: "primary" }),
        this.#createButton("delete", "Delete"),
        this.#createButton("class", "Class"),
        this.#createButton("merge", "Merge"),
      ),
    );
  }

  #getCropImage(track) {
    const key = [this.session.layout.sourceDigest, track.id, track.first, track.last, track.boxes, track.score].join();
    const url = buildUrl("crop", { sequence: this.session.name, track: track.id, key });
    if (!this.#crops.has(key)) this.#crops.set(key, el("img", { alt: "", draggable: false, "data-url": url }));
    if (this.#crops.size > MAX_CACHED_CROPS) this.#crops.delete(this.#crops.keys().next().value);
    return this.#crops.get(key);
  }

  /** Load sequentially, so that an edit request never queues behind a page of crop requests. */
  async #loadCrops() {
    if (this.#isLoading) return;
    this.#isLoading = true;
    for (let image; this.element.isConnected && (image = this.#grid.querySelector("img:not([src])"));) {
      image.src = image.dataset.url;
      await image.decode().then(
        () => image.classList.add("loaded"),
        () => image.replaceWith(el("span.muted", "No image")),
      );
    }
    this.#isLoading = false;
  }
}
