// The screen of an open sequence: a header above the player or the gallery.

import { createSaveIndicator, showShortcuts } from "./dialogs.js";
import { createIcon, el, setChildren } from "./dom.js";
import { formatCount } from "./format.js";
import { Gallery } from "./gallery.js";
import { createButton } from "./keys.js";
import { renderStatusBadge } from "./navigation.js";
import { Player } from "./player.js";
import { buildRouteHash } from "./route.js";
import { assignGroup, createHistoryCommands } from "./track-commands.js";

export class Workspace {
  #header = el("header.top");
  element = el(".workspace");

  constructor(session) {
    this.session = session;
    this.screens = { player: new Player(session), gallery: new Gallery(session, () => this.#navigateTo("player")) };
    const toggleView = () => this.#navigateTo(this.view === "player" ? "gallery" : "player");
    const showHelp = () => showShortcuts(this.commands, this.screen.gestures);
    this.generalCommands = assignGroup("General", [
      ...createHistoryCommands(session),
      { label: "Gallery or player", keys: ["G"], run: toggleView },
      { label: "All deployments", keys: ["Q"], run: () => (location.hash = "") },
      { id: "help", label: "Show the shortcuts", keys: ["?"], run: showHelp },
    ]);
    this.saveIndicator = createSaveIndicator(session);
    session.on("overview", () => this.#renderHeader());
  }

  get pendingEditCount() {
    return this.session.pendingEditCount;
  }

  get commands() {
    return [...this.screen.commands, ...this.generalCommands];
  }

  showView(view) {
    this.deactivate();
    this.view = view;
    this.screen = this.screens[view];
    this.#renderHeader();
    setChildren(this.element, this.#header, this.screen.element);
    this.screen.activate();
  }

  deactivate() {
    this.session.flushDeferredEdit();
    this.screen?.deactivate();
  }

  #navigateTo(view) {
    location.hash = buildRouteHash(this.session.name, view);
  }

  #renderHeader() {
    const { name, overview } = this.session;
    const reviewedCount = overview.reviewed.reduce((sum, [start, stop]) => sum + stop - start, 0);
    const renderTab = (view, label) =>
      el(view === this.view ? "a.active" : "a", { href: buildRouteHash(name, view) }, label);
    const renderButton = (id, content) =>
      createButton(this.generalCommands, id, content, { showShortcut: id === "help" });
    const [undo, redo] = ["undo", "redo"].map((action) => {
      const control = renderButton(action, createIcon(action));
      if (overview[action]) control.title += `: ${overview[action]}`;
      return control;
    });
    setChildren(
      this.#header,
      el("a.back", { href: "#", title: "All deployments (Q)" }, createIcon("previous"), "Deployments"),
      el("h1", name),
      el("nav.tabs", renderTab("player", "Player"), renderTab("gallery", "Gallery")),
      el("span.progress.muted", renderStatusBadge(overview.status), `${formatCount(reviewedCount, "frame")} checked`),
      this.saveIndicator,
      el(".group", undo, redo, renderButton("help", "Keys")),
    );
  }
}
