// Entry point: routes the URL fragment to a screen and dispatches keyboard events to its commands.

import { el, setChildren } from "./dom.js";
import { findFloorIndex } from "./format.js";
import { handleKey } from "./keys.js";
import { DeploymentList } from "./list.js";
import { QuestionScreen } from "./question-screen.js";
import { AuditSource, QueueSource } from "./question-sources.js";
import { parseRoute, storeStepInRoute } from "./route.js";
import { ReviewSession } from "./session.js";
import { SpeciesScreen } from "./species.js";
import { Workspace } from "./workspace.js";

const PAGES = {
  deployments: () => new DeploymentList(),
  queue: () => new QuestionScreen("queue", QueueSource),
  species: () => new SpeciesScreen(),
  audit: () => new QuestionScreen("audit", AuditSource),
};

const root = document.getElementById("screen");
let screen = null;
let navigationCount = 0;
let savesFinished = null;

async function navigate() {
  const [route, navigationId] = [parseRoute(), (navigationCount += 1)];
  const { sequence, view } = route;
  const page = Object.hasOwn(PAGES, route.page) ? route.page : "deployments";
  if (screen?.session && screen.session.name === sequence) return screen.showView(view);
  screen?.deactivate();
  savesFinished = Promise.all([savesFinished, (screen?.session ?? screen)?.savesFinished]);
  screen = null;
  document.title = `${sequence ?? page[0].toUpperCase() + page.slice(1)} · fishray review`;
  setChildren(root, el("main.message.loading.muted", "Opening…"));
  try {
    await savesFinished; // The next screen must load the edits of the previous one.
    const nextScreen = await (sequence === null ? openPage(page) : openSequence(route));
    if (navigationId !== navigationCount) return nextScreen.deactivate();
    screen = nextScreen;
    setChildren(root, screen.element);
    screen.showView?.(view);
  } catch (error) {
    if (navigationId !== navigationCount) return;
    setChildren(
      root,
      el(
        "main.message",
        el("h1", "This page could not be loaded"),
        el("p.muted", error.message),
        el("a", { href: "./" }, "All deployments"),
      ),
    );
  }
}

async function openPage(name) {
  const page = PAGES[name]();
  await page.load();
  return page;
}

async function openSequence({ sequence, step, track, time }) {
  const session = new ReviewSession(sequence);
  await session.load();
  const defaultStep = session.tracks.get(track)?.first ?? findFloorIndex(session.layout.times, time);
  session.step = Math.min(step || defaultStep, session.stepCount - 1);
  if (session.tracks.has(track)) session.select([track]);
  let timer;
  session.on("step", () => {
    clearTimeout(timer); // debounce: browsers rate-limit history.replaceState
    timer = setTimeout(() => screen?.session === session && storeStepInRoute(session.step), 300);
  });
  return new Workspace(session);
}

addEventListener("hashchange", navigate);
addEventListener("keydown", (event) => screen && handleKey(event, screen.commands));
addEventListener("focus", () => screen?.session?.checkForChanges().catch(() => {}));
addEventListener("beforeunload", (event) => screen?.pendingEditCount && event.preventDefault());
navigate();
