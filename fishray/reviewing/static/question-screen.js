// The screen of the queue and of the audit: one frame at a time, whose count one key confirms.
// Answers are saved in the background, in order, while the next question is on the screen.

import { getJson, postJson } from "./api.js";
import { createSaveIndicator, promptText, showFailure, showNotice, showShortcuts } from "./dialogs.js";
import { createIcon, el, setChildren } from "./dom.js";
import { formatClassName, formatTime } from "./format.js";
import { createButton } from "./keys.js";
import { renderNavigation } from "./navigation.js";
import { loadImage } from "./question-sources.js";
import { QuestionView } from "./question-view.js";
import { buildRouteHash } from "./route.js";
import { assignGroup } from "./track-commands.js";

const MIN_DISPLAY_MS = 200; // A second press within this time cannot be an answer to the new frame.
const GESTURES = [
  ["Remove a false box and its track", "click it, or its crop"],
  ["Remove it from this frame only", "Shift+click"],
  ["Add a missed animal", "click it; Alt+click in a box"],
  ["Add it with an exact box", "drag"],
  ["Zoom; pan", "wheel; right-drag"],
];

export class QuestionScreen extends EventTarget {
  pendingAnswers = [];
  savesFinished = Promise.resolve();
  #question = null; // null while the next one is loading
  #shownAt = 0;
  #history = []; // {question, revision}: the answers that can be undone, and the revision after each
  #isActive = true;
  #view = new QuestionView(() => this.#renderPrompt());
  #progress = el("span.progress.muted.work");
  #prompt = el(".question-prompt");
  #body = el("main.question");

  /** `Source` is `QueueSource` or `AuditSource`. */
  constructor(tab, Source) {
    super();
    this.source = new Source(this);
    this.commands = assignGroup("Questions", this.#createCommands());
    const help = createButton(this.commands, "help", "Keys");
    this.element = el(".workspace", renderNavigation(tab, this.#progress, createSaveIndicator(this), help), this.#body);
  }

  get pendingEditCount() {
    return this.pendingAnswers.length;
  }

  async load() {
    await this.#showQuestion(await this.source.takeQuestion());
  }

  deactivate() {
    this.#isActive = false;
    this.#view.stopLoop();
  }

  renderProgress() {
    setChildren(this.#progress, this.source.renderProgress());
  }

  async advance(getQuestion = () => this.source.takeQuestion()) {
    this.#question = null;
    this.#body.classList.add("waiting");
    try {
      await this.#showQuestion(await getQuestion());
    } catch (error) {
      const retry = el("button.primary", { onclick: () => this.advance() }, "Try again");
      this.#showMessage([el("h1", "The next frame could not be loaded"), el("p.muted", error.message), el("", retry)]);
    }
  }

  #createCommands() {
    const view = this.#view;
    const requireQuestion = (run) => ({ ignoresDoubleClick: true, run: (keys) => this.#question && run(keys) });
    const toggleFlag = (name) => () => [(view[name] = !view[name]), view.repaint()];
    const toggleBox = (key) => view.boxes[key - 1] && view.toggleBox(view.boxes[key - 1]);
    const openPlayer = async () => {
      const { sequence, step } = this.#question;
      await this.savesFinished;
      location.hash = `${buildRouteHash(sequence)}&step=${step}`;
    };
    const promptClass = async () => {
      const hint = "It applies to the last animal that you added, and to the next ones.";
      const name = await promptText("Class of the added animal", { choices: this.#question.classNames, hint });
      if (name) view.setAddedClassName(name);
    };
    const skip = () => {
      const question = this.#question;
      this.advance(async () => [await this.source.skipQuestion(question), await this.source.takeQuestion()][1]);
    };
    return [
      { id: "confirm", label: "Confirm the count", keys: ["Enter", "A"], ...requireQuestion(() => this.#confirm()) },
      { label: "Remove or restore box 1 to 9", keys: [..."123456789"], ...requireQuestion(toggleBox) },
      { label: "Name the added animal", keys: ["C"], ...requireQuestion(promptClass) },
      { id: "loop", label: "Enlarge the loop, or go back", keys: [" "], run: toggleFlag("isLoopEnlarged") },
      { label: "Hide or show the boxes", keys: ["H"], run: toggleFlag("areBoxesHidden") },
      { id: "skip", label: this.source.skipLabel, keys: ["S"], ...requireQuestion(skip) },
      { id: "player", label: "Open in the player", keys: ["P"], ...requireQuestion(openPlayer) },
      { id: "undo", label: "Undo", keys: ["Mod+Z"], run: () => this.#undo() },
      { label: "All deployments", keys: ["Q"], run: () => (location.hash = "") },
      { id: "help", label: "Show the shortcuts", keys: ["?"], run: () => showShortcuts(this.commands, GESTURES) },
    ];
  }

  async #showQuestion(question) {
    const content = question ? await loadImage(question) : await this.source.renderEnd();
    if (!this.#isActive) return;
    this.renderProgress();
    if (!question) return this.#showMessage(content);
    const view = this.#view;
    [this.#question, this.#shownAt] = [question, performance.now()];
    this.#body.className = "question";
    if (!this.#body.contains(view.canvas)) {
      const loop = el(".question-loop", view.loopCanvas, createButton(this.commands, "loop", "Enlarge"));
      setChildren(this.#body, el(".viewport", view.canvas), view.crops, el("aside.panel", this.#prompt, loop));
    }
    view.showQuestion(question, content);
    // The next frame has priority over the loop. If it fails, `takeQuestion` reports that.
    const playLoop = () => this.#isActive && view.playLoop(question);
    this.source.prefetchQuestions(question).then(playLoop, playLoop);
  }

  #showMessage(content) {
    this.#view.stopLoop();
    this.#body.className = "message";
    setChildren(this.#body, content);
  }

  #renderPrompt() {
    const { question, image, countedBoxes, hasChanges } = this.#view;
    const counts = Map.groupBy(countedBoxes, (box) => box.className);
    const subject = question.className ?? (counts.size === 1 ? [...counts.keys()][0] : null);
    const count = subject === null ? countedBoxes.length : (counts.get(subject)?.length ?? 0);
    const others = [...counts].filter(([name]) => name !== subject && (subject !== null || name !== null));
    const renderButton = (id, content, options) => createButton(this.commands, id, content, options);
    const confirm = renderButton("confirm", [createIcon("check"), hasChanges ? `Save ${count}` : `Yes, ${count}`], {
      variant: "primary",
    });
    confirm.disabled = !image.bitmap;
    const otherCounts = others.map(([name, boxes]) => `${boxes.length} ${formatClassName(name)}`).join(", ");
    setChildren(
      this.#prompt,
      el("h1", el("b", count), ` ${subject ?? (count === 1 ? "animal" : "animals")} here?`),
      otherCounts && el("p", `${subject === null ? "" : "And "}${otherCounts}.`),
      el("p.muted.reason", `${question.reason}.`),
      el(
        "p.muted.source",
        { title: `${question.video}, frame ${question.frame}` },
        el("b", question.deployment),
        ` at ${formatTime(question.time, 1)}`,
      ),
      image.error && el("p.warn", `No image: ${image.error}`),
      confirm,
      el(
        ".group",
        renderButton("skip", "Skip"),
        renderButton("player", "Player"),
        renderButton("undo", "Undo", { showShortcut: false }),
      ),
      el(
        "p.muted",
        "Click a false box to remove it and its track. Click a missed animal to add it; dotted boxes are weak detections.",
      ),
    );
  }

  #confirm() {
    const [question, view] = [this.#question, this.#view];
    if (!view.image.bitmap || performance.now() - this.#shownAt < MIN_DISPLAY_MS) return;
    const [answer, edit] = [{ question, revision: null }, view.buildEdit()];
    const description = `${view.countedBoxes.length} in frame ${question.frame} of ${question.video}`;
    this.#history.push(answer);
    this.#sendEdit(question, description, async () => {
      answer.revision = (
        await postJson("edits", { sequence: question.sequence, revision: question.revision, edit })
      ).revision;
    });
    this.source.recordAnswer(question, true);
    this.advance();
  }

  #sendEdit(question, description, send) {
    this.pendingAnswers.push(question);
    this.dispatchEvent(new Event("saving"));
    this.savesFinished = this.savesFinished.then(async () => {
      await send().catch((error) => showFailure(`Not saved: ${description}: ${error.message}`));
      this.pendingAnswers.shift();
      this.dispatchEvent(new Event("saving"));
    });
  }

  #undo() {
    if (this.#body.classList.contains("waiting")) return;
    if (this.#question && this.#view.hasChanges) return this.#view.resetAnswer();
    const answer = this.#history.pop();
    if (!answer) return showNotice("There is no answer to undo");
    const { question } = answer;
    const { sequence, video, frame, deployment, className, reason } = question;
    this.#sendEdit(question, `the undo of frame ${frame} of ${video}`, async () => {
      if (!answer.revision) return; // The answer itself was not saved.
      const { revision } = await postJson("edits", { sequence, revision: answer.revision, edit: { action: "undo" } });
      const previous = this.#history.findLast((each) => each.question.sequence === sequence);
      if (previous?.revision === question.revision) previous.revision = revision;
    });
    this.advance(async () => {
      await this.savesFinished;
      await this.source.recordAnswer(question, false);
      return { ...(await getJson("question", { sequence, video, frame })), deployment, className, reason };
    });
  }
}
