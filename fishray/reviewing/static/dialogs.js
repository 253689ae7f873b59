// Notices, the text prompt and the shortcut help.

import { createIcon, el, setChildren } from "./dom.js";
import { foldName, formatCount } from "./format.js";
import { renderKeyCaps } from "./keys.js";

let noticeTimer;

export function showNotice(text, severity = "info") {
  const notices = document.getElementById("notices");
  setChildren(notices, el(`.notice.${severity}`, text[0].toUpperCase() + text.slice(1)));
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => setChildren(notices), severity === "info" ? 2500 : 8000);
}

/** Report an edit that was not saved. The message stays until it is dismissed. */
export function showFailure(text) {
  const failures = document.getElementById("failures");
  const dismiss = () => {
    failure.remove();
    failures.dispatchEvent(new Event("change"));
  };
  const failure = el(".notice.failure.bad", el("span", text), el("button", { onclick: dismiss }, "Dismiss"));
  setChildren(document.getElementById("notices"));
  failures.append(failure);
  failures.dispatchEvent(new Event("change"));
}

/** Create the indicator of `saver.pendingEditCount` and of the failures that have not been dismissed. */
export function createSaveIndicator(saver) {
  const [element, failures] = [el("span.saving"), document.getElementById("failures")];
  const render = () => {
    const failureCount = failures.childElementCount;
    if (failureCount) setChildren(element, el("span.bad", `${formatCount(failureCount, "edit")} not saved`));
    else if (saver.pendingEditCount) setChildren(element, el("span.muted", "Saving…"));
    else setChildren(element, el("span.good", createIcon("check"), "Saved"));
  };
  saver.addEventListener("saving", render);
  failures.onchange = render;
  render();
  return element;
}

function showDialog(dialog) {
  dialog.addEventListener("close", () => dialog.remove());
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
  document.body.append(dialog);
  dialog.showModal();
}

/** Resolves to the entered text, or to null if the dialog is dismissed.
 * The input filters `choices`, and Enter takes the highlighted one. The last entry is the text as it was typed. */
export function promptText(title, { hint, choices = [], current = null }) {
  return new Promise((resolve) => {
    const submitText = (text) => {
      resolve(text || null);
      dialog.close();
    };
    let activeIndex = -1;
    const filterChoices = () => {
      const [text, query] = [input.value.trim(), foldName(input.value)];
      const getRank = (name) => (foldName(name) === query ? 0 : foldName(name).startsWith(query) ? 1 : 2);
      const matches = choices.filter((name) => foldName(name).includes(query)).sort((a, b) => getRank(a) - getRank(b));
      if (!matches.length || foldName(matches[0]) !== query)
        return text && matches.length ? [...matches, text] : matches;
      return [matches[0] === current ? text : matches[0], ...matches.slice(1)]; // Retyping `current` respells it.
    };
    const list = el(".choices");
    const renderChoices = () => {
      const renderChoice = (name, index) =>
        el(
          index === activeIndex ? "button.active" : "button",
          { onclick: () => submitText(name) },
          name,
          !choices.includes(name) &&
            el("span.muted", foldName(name) === foldName(current ?? "") ? "rename" : "new class"),
        );
      setChildren(list, filterChoices().map(renderChoice));
      list.children[activeIndex]?.scrollIntoView({ block: "nearest" });
    };
    const onkeydown = (event) => {
      const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.key === "Enter") submitText(filterChoices()[activeIndex] ?? input.value.trim());
      else if (offset) activeIndex = Math.max(-1, Math.min(filterChoices().length - 1, activeIndex + offset));
      else return;
      event.preventDefault();
      renderChoices();
    };
    const oninput = () => {
      activeIndex = input.value.trim() ? 0 : -1;
      renderChoices();
    };
    const input = el("input", { onkeydown, oninput, maxLength: 200, "aria-label": title });
    const dialog = el(
      "dialog.prompt",
      { onclose: () => resolve(null) },
      el("", el("h2", title), input, list, el("p.muted", hint)),
    );
    renderChoices();
    showDialog(dialog);
  });
}

export function showShortcuts(commands, gestures) {
  const renderRow = (label, keys) => el(".key-row", el("span", label), el("span.caps", keys));
  const groups = [...Map.groupBy(commands, (command) => command.group)].map(([name, groupCommands]) =>
    el(
      "section",
      el("h3", name),
      groupCommands.map((command) => renderRow(command.label, renderKeyCaps(command.keys[0]))),
    ),
  );
  const mouseSection = el(
    "section",
    el("h3", "Mouse"),
    gestures.map(([label, gesture]) => renderRow(label, el("span.muted", gesture))),
  );
  const onkeydown = (event) => {
    if (event.key !== "?") return;
    event.preventDefault();
    dialog.close();
  };
  const dialog = el("dialog.keys", { onkeydown }, el("", el("h2", "Keys"), el(".columns", groups, mouseSection)));
  showDialog(dialog);
}
