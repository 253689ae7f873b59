// The two suppliers of a `QuestionScreen`: the campaign queue and the audit's sample.

import { getJson, postJson } from "./api.js";
import { FrameCache } from "./caches.js";
import { showNotice } from "./dialogs.js";
import { createTableHead, el } from "./dom.js";
import { formatClassName, formatCount, formatDuration, formatNumber } from "./format.js";
import { DEFAULT_IMAGE_WIDTH } from "./session.js";

const PREFETCH_COUNT = 2;
const DEFAULT_SAMPLE_SIZE = 150;

/** Resolves to `{bitmap}` or `{error}`. The full width keeps small animals visible under zoom. */
export function loadImage(question) {
  question.frameCache ??= new FrameCache(question.sequence);
  return question.frameCache.getFrame(question.step, Math.max(DEFAULT_IMAGE_WIDTH, question.width));
}

export class QueueSource {
  skipLabel = "Skip this deployment for now";
  #buffer = [];
  #current = null;
  #skipped = [];
  #isExhaustive = false;
  #requests = Promise.resolve();
  #response = null;

  constructor(screen) {
    this.screen = screen;
  }

  /** Resolves to null if no question is left. */
  async takeQuestion() {
    this.#current = null;
    if (!this.#buffer.length) await this.#requests;
    if (!this.#buffer.length) await this.#fillBuffer(1);
    return (this.#current = this.#buffer.shift() ?? null);
  }

  async prefetchQuestions(current) {
    this.#current = current;
    await this.#fillBuffer(PREFETCH_COUNT);
    this.screen.renderProgress();
    for (const question of this.#buffer.slice()) await loadImage(question);
  }

  /** After an undo, the buffered questions may hold an outdated revision. */
  async recordAnswer(_, isAnswered) {
    if (isAnswered) return;
    await this.#requests;
    this.#buffer = [];
  }

  skipQuestion(question) {
    this.#skipped.push(question.sequence);
  }

  renderProgress() {
    const { questions, seconds, confirmed, partial, unreviewed } = this.#response.work;
    const total = confirmed + partial + unreviewed;
    return [
      el("progress", { value: confirmed / (total || 1) }),
      `${formatNumber(confirmed)} of ${formatNumber(total)} confirmed · `,
      questions
        ? `about ${formatCount(questions, "question")} left (${formatDuration(seconds)})`
        : "more checking is unlikely to change MaxN",
    ];
  }

  renderEnd() {
    const { work, errors } = this.#response;
    const createResumeButton = (label, reset) =>
      el("button", { onclick: () => [reset(), this.screen.advance()] }, label);
    const openCount = work.partial + work.unreviewed;
    const title = work.questions
      ? "Only skipped questions are left"
      : openCount
        ? "No question is left"
        : "More checking is unlikely to change MaxN";
    return [
      el("h1", title),
      el(
        "p.muted",
        `${formatCount(work.confirmed, "deployment")} confirmed${openCount ? `; ${formatNumber(openCount)} not` : ""}.`,
      ),
      el(
        "p.muted",
        "The queue finds animals through the model's evidence. An audit measures how many the model misses.",
      ),
      !work.questions &&
        work.partial > 0 &&
        el("p.muted", "A species count is confirmed only once the tracks that could be that species are named."),
      errors.slice(0, 5).map((message) => el("p.warn", message)),
      el(
        ".group",
        el("a", { href: "#deployments" }, "See the deployments"),
        this.#skipped.length > 0 && createResumeButton("Ask the skipped ones", () => (this.#skipped = [])),
        !this.#isExhaustive && createResumeButton("Keep checking", () => (this.#isExhaustive = true)),
      ),
    ];
  }

  /** Requests run one at a time and after the pending saves, so that no question is stale or fetched twice. */
  #fillBuffer(size) {
    const request = this.#requests.then(async () => {
      await this.screen.savesFinished;
      const held = [this.#current, ...this.#buffer, ...this.screen.pendingAnswers].filter(Boolean);
      this.#response = await postJson("queue", {
        count: Math.max(0, size - this.#buffer.length),
        excluded: [...this.#skipped, ...held.map((question) => question.sequence)],
        is_exhaustive: this.#isExhaustive,
      });
      this.#buffer.push(...this.#response.questions);
    });
    this.#requests = request.catch(() => {});
    return request;
  }
}

export class AuditSource {
  skipLabel = "Skip a frame that cannot be counted";
  #frames = [];
  #prefetched = null; // {frame, question}, where `question` is a promise
  #lastSequence = null;

  constructor(screen) {
    this.screen = screen;
  }

  /** The estimate uses the answered prefix of the sample, so frames are taken strictly in order. */
  async takeQuestion() {
    if (!this.#openFrames.length) {
      await this.screen.savesFinished;
      this.#frames = (await getJson("audit/frames")).frames;
    }
    const [[frame], prefetched] = [this.#openFrames, this.#prefetched];
    this.#prefetched = null;
    if (!frame) return null;
    const isFresh = prefetched?.frame === frame && frame.sequence_id !== this.#lastSequence;
    return isFresh ? prefetched.question : this.#fetchQuestion(frame);
  }

  async prefetchQuestions() {
    const frame = this.#openFrames[1];
    this.#prefetched = frame && { frame, question: this.#fetchQuestion(frame) };
    if (frame) await loadImage(await this.#prefetched.question);
  }

  recordAnswer(question, isAnswered) {
    Object.assign(this.#findFrame(question) ?? {}, { is_answered: isAnswered });
    this.#lastSequence = question.sequence;
  }

  async skipQuestion(question) {
    await postJson("audit/skip", { video: question.video, frame: question.frame });
    this.#findFrame(question).is_skipped = true;
  }

  renderProgress() {
    const total = this.#frames.length;
    const doneCount = total - this.#openFrames.length;
    const text = `${formatNumber(doneCount)} of ${formatCount(total, "sampled frame")} done`;
    return total > 0 && [el("progress", { value: doneCount / total }), text];
  }

  async renderEnd() {
    if (!this.#frames.length) return this.#renderSampleForm();
    const { estimates, warnings } = await getJson("audit/estimates");
    const formatValue = (value) => value?.toFixed(2) ?? "–";
    const renderRow = (row) =>
      el(
        "tr",
        el("td", formatClassName(row.class_name)),
        el("td.number", el("b", formatValue(row.mean_count))),
        el("td.number", `${formatValue(row.mean_count_low)} to ${formatValue(row.mean_count_high)}`),
        [row.model_mean_count, row.bias].map((value) => el("td.number", formatValue(value))),
      );
    const labels = ["Mean per frame", "95% interval", "Model's mean", "Model's bias"];
    return [
      el("h1", "The audit is complete"),
      el(
        ".card.scroll.estimates",
        el("table", createTableHead(["Class", ...labels], labels), el("tbody", estimates.map(renderRow))),
      ),
      warnings.map((warning) => el("p.warn", warning)),
      el("p.muted", "fishray audit and fishray report show these estimates too."),
    ];
  }

  get #openFrames() {
    return this.#frames.filter((frame) => !frame.is_answered && !frame.is_skipped);
  }

  #findFrame(question) {
    return this.#frames.find((frame) => frame.video_id === question.video && frame.frame === question.frame);
  }

  /** A frame that cannot be opened is still presented, without an image, so that it can be skipped. */
  async #fetchQuestion({ deployment, sequence_id: sequence, video_id: video, frame }) {
    await this.screen.savesFinished;
    const details = { deployment, reason: "This frame was drawn at random: count every animal in it" };
    try {
      return { ...(await getJson("question", { sequence, video, frame })), ...details };
    } catch (error) {
      if (!error.status) throw error;
      const frameCache = { getFrame: async () => ({ error: error.message }) };
      const emptyLists = { boxes: [], suggestions: [], regions: [], loop: [], classNames: [], boxSize: [1, 1] };
      return { sequence, video, frame, step: 0, time: 0, width: 1, height: 1, frameCache, ...emptyLists, ...details };
    }
  }

  #renderSampleForm() {
    const input = el("input", { type: "number", min: 10, value: DEFAULT_SAMPLE_SIZE, "aria-label": "Frames" });
    const drawSample = async ({ target }) => {
      target.disabled = true;
      try {
        await postJson("audit/sample", { sample: input.valueAsNumber });
        this.screen.advance();
      } catch (error) {
        showNotice(error.message, "bad");
        target.disabled = false;
      }
    };
    return [
      el("h1", "No audit has been drawn"),
      el(
        "p.muted",
        "Count a random sample of frames to estimate the mean abundance, with a 95% interval, and the model's bias.",
      ),
      el(".group", input, "frames", el("button.primary", { onclick: drawSample }, "Draw the sample")),
    ];
  }
}
