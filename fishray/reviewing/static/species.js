// The species screen: groups of crops from the whole campaign, each of which is named with one key.

import { buildUrl, getJson, postJson } from "./api.js";
import { promptText, showFailure, showNotice, showShortcuts } from "./dialogs.js";
import { el, setChildren } from "./dom.js";
import { clamp, formatCount, formatNumber, formatTime } from "./format.js";
import { createButton } from "./keys.js";
import { renderNavigation } from "./navigation.js";
import { buildRouteHash } from "./route.js";
import { NOT_AN_ANIMAL, renderClassPanel } from "./species-classes.js";

const GESTURES = [
  ["Pull a crop out of its group, or put it back", "click"],
  ["Open a crop in the player", "click its caption"],
];

const getTrackKey = ({ sequence, track }) => `${track} ${sequence}`;
const toReferences = (tracks) => tracks.map(({ sequence, track }) => [sequence, track]);
const buildPlayerHash = ({ sequence, track, step }) => `${buildRouteHash(sequence)}&track=${track}&step=${step}`;

export class SpeciesScreen {
  pendingEditCount = 0;
  savesFinished = Promise.resolve();
  #overview = null;
  #groups = [];
  #groupIndex = 0;
  #cursor = -1;
  #pulledOut = new Set(); // track keys
  #hotkeyNames = []; // A class keeps its digit while the screen is open.
  #browsedClass; // undefined for the suggestions, null for the unnamed tracks
  #images = new Map();
  #header = el(".species-header");
  #panel = el("aside.species-panel");
  #list = el(".species-groups.scroll");
  #actions = el(".gallery-actions");
  element = el(".workspace", this.#header, el("main.species", this.#panel, this.#list, this.#actions));
  commands = this.#createCommands();

  async load() {
    this.#setOverview(await getJson("species/suggestions", { reload: true }));
    this.#groups = this.#overview.groups ?? [];
    this.#render();
  }

  deactivate() {}

  get #group() {
    return this.#groups[this.#groupIndex];
  }

  get #keptTracks() {
    return this.#group?.tracks.filter((track) => !this.#pulledOut.has(getTrackKey(track))) ?? [];
  }

  #createCommands() {
    const hasTracks = () => this.#keptTracks.length > 0;
    const withCursorTrack = (run) => () => this.#group?.tracks[this.#cursor] && run(this.#group.tracks[this.#cursor]);
    const nameByDigit = (digit) => this.#hotkeyNames[digit - 1] && this.#nameGroup(this.#hotkeyNames[digit - 1]);
    const accept = () => (this.#group?.className ? this.#nameGroup(this.#group.className) : this.#promptName());
    const naming = [
      { id: "accept", label: "Accept the suggested name", keys: ["Enter"], isEnabled: hasTracks, run: accept },
      { id: "name", label: "Type a name", keys: ["C", "N"], isEnabled: hasTracks, run: () => this.#promptName() },
      { label: "Name by its digit (1 to 9)", keys: [..."123456789"], run: nameByDigit },
      {
        id: "delete",
        label: "Not an animal",
        keys: ["Delete", "Backspace"],
        isEnabled: hasTracks,
        run: () => this.#nameGroup(NOT_AN_ANIMAL),
      },
      { id: "skip", label: "Skip", keys: ["S"], isEnabled: hasTracks, run: () => this.#skipGroup() },
      { id: "undo", label: "Undo", keys: ["Mod+Z"], run: () => this.#undoNaming() },
      {
        id: "publish",
        label: "Classify the campaign",
        keys: ["Mod+Enter"],
        isEnabled: () => this.#overview.isTrained && !this.#overview.isPublished,
        run: () => this.#publishClassifier(),
      },
    ];
    const moving = [
      { label: "Next group", keys: ["ArrowDown"], run: () => this.#selectGroup(this.#groupIndex + 1) },
      { label: "Previous group", keys: ["ArrowUp"], run: () => this.#selectGroup(this.#groupIndex - 1) },
      { label: "Next crop", keys: ["ArrowRight"], isRepeatable: true, run: () => this.#moveCursor(1) },
      { label: "Previous crop", keys: ["ArrowLeft"], isRepeatable: true, run: () => this.#moveCursor(-1) },
      { label: "Pull the crop out, or put it back", keys: [" "], run: withCursorTrack((t) => this.#toggleTrack(t)) },
      { label: "Open in the player", keys: ["P"], run: withCursorTrack((t) => (location.hash = buildPlayerHash(t))) },
      { label: "Back to the suggestions", keys: ["Escape"], run: () => this.#browseClass(undefined) },
      { id: "help", label: "Keys", keys: ["?"], run: () => showShortcuts(this.commands, GESTURES) },
    ];
    return [
      ...naming.map((command) => ({ ...command, group: "Name a group", ignoresDoubleClick: true })),
      ...moving.map((command) => ({ ...command, group: "Move" })),
    ];
  }

  #selectGroup(index) {
    [this.#groupIndex, this.#cursor] = [clamp(index, 0, Math.max(0, this.#groups.length - 1)), -1];
    this.#render();
    this.#list.querySelector(".active")?.scrollIntoView({ block: "nearest" });
  }

  #moveCursor(offset) {
    this.#cursor = clamp(this.#cursor + offset, 0, (this.#group?.tracks.length ?? 1) - 1);
    this.#render();
    this.#list.querySelector(".cursor")?.scrollIntoView({ block: "nearest" });
  }

  #toggleTrack(track) {
    if (!this.#pulledOut.delete(getTrackKey(track))) this.#pulledOut.add(getTrackKey(track));
    this.#render();
  }

  async #promptName() {
    const [group, tracks] = [this.#group, this.#keptTracks];
    if (!tracks.length) return;
    const choices = this.#overview.classes.map(({ name }) => name).filter((name) => name !== NOT_AN_ANIMAL);
    const hint = "Choose a class, or type a new one.";
    const name = await promptText(`Name ${formatCount(tracks.length, "track")}`, { hint, choices });
    if (name && group === this.#group) this.#nameGroup(name);
  }

  #nameGroup(name) {
    const tracks = this.#takeKeptTracks();
    if (!tracks.length) return;
    this.#enqueueRequest(async () => {
      const body = { tracks: toReferences(tracks), class_name: name === NOT_AN_ANIMAL ? null : name };
      showNotice(`${formatCount(tracks.length, "track")}: ${(await postJson("species/names", body)).className}`);
    });
  }

  #skipGroup() {
    const tracks = this.#takeKeptTracks();
    if (tracks.length) this.#enqueueRequest(() => postJson("species/skip", { tracks: toReferences(tracks) }));
  }

  /** Remove the active group. The crops that were pulled out take its place, as a group without a suggestion. */
  #takeKeptTracks() {
    const kept = this.#keptTracks;
    if (!kept.length) return kept;
    const others = this.#group.tracks.filter((track) => this.#pulledOut.delete(getTrackKey(track)));
    this.#groups.splice(this.#groupIndex, 1, ...(others.length ? [{ tracks: others, isPulledOut: true }] : []));
    this.#selectGroup(this.#groupIndex);
    return kept;
  }

  #undoNaming() {
    this.#enqueueRequest(async () => {
      if (!this.#overview.canUndo && this.pendingEditCount === 1) return showNotice("There is nothing to undo");
      const { group } = await postJson("species/undo", {});
      this.#groups.splice(this.#groupIndex, 0, group);
      showNotice(`Undone: the names of ${formatCount(group.tracks.length, "track")}`);
    });
  }

  #publishClassifier() {
    this.#enqueueRequest(async () => {
      await postJson("species/classifier", {});
      showNotice("The counts now use this classifier");
    });
  }

  async #renameClass(old) {
    const choices = this.#overview.classes.map(({ name }) => name).filter((name) => name !== NOT_AN_ANIMAL);
    const hint = "This applies to the whole campaign. Choosing another class merges the two, which cannot be undone.";
    const name = await promptText(`Rename ${old}`, { hint, choices, current: old });
    if (!name) return;
    this.#enqueueRequest(async () => {
      const { className } = await postJson("species/rename", { old, new: name });
      if (this.#browsedClass === old) this.#browsedClass = className;
      if (!this.#hotkeyNames.includes(className))
        this.#hotkeyNames = this.#hotkeyNames.map((each) => (each === old ? className : each));
      this.#groups = [];
    });
  }

  #browseClass(name) {
    if (name === this.#browsedClass) return;
    [this.#browsedClass, this.#groups, this.#groupIndex] = [name, [], 0];
    this.#enqueueRequest(() => {});
  }

  /** Requests run in order. The groups are fetched again after the last one, so that typing never waits for them. */
  #enqueueRequest(send) {
    this.pendingEditCount += 1;
    this.#render();
    this.savesFinished = this.savesFinished.then(async () => {
      let reload = false;
      try {
        await send();
      } catch (error) {
        showFailure(`Not saved: ${error.message}`);
        [reload, this.#groups] = [true, []];
      }
      if (reload || this.pendingEditCount === 1)
        await this.#updateGroups(reload).catch((error) => showNotice(error.message, "bad"));
      this.pendingEditCount -= 1;
      this.#render();
    });
  }

  async #updateGroups(reload) {
    const name = this.#browsedClass;
    this.#setOverview(await getJson("species/suggestions", { reload }));
    const { groups = [] } =
      name === undefined ? this.#overview : await getJson("species/tracks", name === null ? {} : { name });
    if (this.pendingEditCount > 1 && !reload) return; // They predate an answer that is waiting to be sent.
    // The active group stays as it is, or a key could name crops that the reviewer has not looked at.
    const kept = this.#groups.filter((group) => group === this.#group || group.isPulledOut);
    const keptKeys = new Set(kept.flatMap((group) => group.tracks.map(getTrackKey)));
    const omitKept = (group) => ({ ...group, tracks: group.tracks.filter((t) => !keptKeys.has(getTrackKey(t))) });
    this.#groupIndex = Math.max(0, kept.indexOf(this.#group));
    this.#groups = [...kept, ...groups.map(omitKept).filter((group) => group.tracks.length)];
    this.#list.scrollTop = 0;
  }

  #setOverview(overview) {
    this.#overview = { classes: [], ...overview };
    const used = this.#overview.classes.filter((each) => each.namedCount + each.predictedCount);
    const getSize = (each) => each.namedCount + each.predictedCount;
    const names = used.sort((a, b) => getSize(b) - getSize(a)).map(({ name }) => name);
    const listed = this.#hotkeyNames.filter((name) => this.#overview.classes.some((each) => each.name === name));
    this.#hotkeyNames = [...new Set([...listed, ...names])].filter((name) => name !== NOT_AN_ANIMAL).slice(0, 9);
  }

  #render() {
    const button = (id, label, options) => createButton(this.commands, id, label, options);
    const status = el("span.saving", this.pendingEditCount ? el("span.muted", "Saving…") : el("span.good", "Saved"));
    setChildren(this.#header, renderNavigation("species", status, button("help", "Keys")));
    this.element.classList.toggle("unembedded", !this.#overview.isEmbedded);
    if (!this.#overview.isEmbedded) return setChildren(this.#list, renderSetupHint(this.#overview.directory));
    const handlers = { onBrowse: (name) => this.#browseClass(name), onRename: (name) => this.#renameClass(name) };
    const publishButton = button("publish", "Classify the campaign", { variant: "primary", showShortcut: false });
    const panelScrollTop = this.#panel.querySelector(".scroll")?.scrollTop ?? 0;
    setChildren(
      this.#panel,
      renderClassPanel(this.#overview, this.#hotkeyNames, this.#browsedClass, handlers, publishButton),
    );
    this.#panel.querySelector(".scroll").scrollTop = panelScrollTop;
    const placeholder = el("p.empty.muted", this.pendingEditCount ? "Updating…" : "No track is left to name here.");
    const images = new Map(); // Reusing the elements keeps the crops from flickering.
    const groups = this.#groups.map((group, index) => this.#renderGroup(group, index, images));
    this.#images = images;
    setChildren(this.#list, groups.length ? groups : placeholder);
    const suggestion = this.#group?.className;
    setChildren(
      this.#actions,
      el("span.muted", this.#group && "Click the odd ones to pull them out, then name the rest."),
      el(
        ".group",
        suggestion && button("accept", `${formatNumber(this.#keptTracks.length)} × ${suggestion}`, { variant: "primary" }),
        button("name", suggestion ? "Another name" : "Name", { variant: suggestion ? "plain" : "primary" }),
        button("delete", "Not an animal"),
        button("skip", "Skip"),
        button("undo", "Undo"),
      ),
    );
  }

  #renderGroup(group, index, images) {
    const isActive = index === this.#groupIndex;
    const renderTile = (track, position) => {
      const key = getTrackKey(track);
      const src = buildUrl("species/crop", { sequence: track.sequence, track: track.track, crop: track.crop });
      images.set(src, this.#images.get(src) ?? el("img", { src, alt: `Track ${track.track}`, loading: "lazy" }));
      const onclick = () => {
        [this.#groupIndex, this.#cursor] = [index, position];
        this.#toggleTrack(track);
      };
      const states = [this.#pulledOut.has(key) && ".pulled-out", isActive && position === this.#cursor && ".cursor"];
      const title = `Open track ${track.track} of ${track.sequence} in the player`;
      return el(
        `figure.species-tile${states.filter(Boolean).join("")}`,
        { "data-track": key },
        el(".species-crop", { onclick }, images.get(src)),
        el("a", { href: buildPlayerHash(track), title }, el("span", track.sequence), formatTime(track.time)),
      );
    };
    return el(
      isActive ? "section.species-group.active" : "section.species-group",
      el("header", { onclick: () => this.#selectGroup(index) }, renderGroupTitle(group, this.#overview.isTrained)),
      el(".species-tiles", group.tracks.map(renderTile)),
    );
  }
}

function renderGroupTitle({ className, probability, tracks, isNamed, isPulledOut }, isTrained) {
  const fallback = isPulledOut ? "Pulled out" : isTrained ? "Unlike the named tracks" : "Similar tracks";
  return [
    el("h2", className ? `${className}${isNamed ? "" : "?"}` : fallback),
    isNamed && el("span.badge.good", "named"),
    probability && el("span.badge.muted", `${Math.min(99, Math.round(100 * probability))}% likely`),
    el("span.muted", formatCount(tracks.length, "track")),
  ];
}

const renderSetupHint = (directory) =>
  el(
    ".message",
    el("h1", "The tracks have no crops yet"),
    el("p.muted", "Run this once, then reload the page:"),
    el("code", `fishray classify ${directory}`),
  );
