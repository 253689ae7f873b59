// The species screen's side panel: the class list, with each class's tracks.

import { createTableHead, el } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

export const NOT_AN_ANIMAL = "not an animal";

/** `browsedClass` is undefined while the suggestions are shown, and null for the unnamed tracks. */
export function renderClassPanel(overview, hotkeyNames, browsedClass, { onBrowse, onRename }, publishButton) {
  const { classes, trackCount, unnamedCount, isEstimate, isTrained, isPublished } = overview;
  const formatEstimate = (count) => (count ? `${isEstimate ? "≈" : ""}${formatNumber(count)}` : "");
  const getRank = ({ name, namedCount, predictedCount }) =>
    hotkeyNames.includes(name) ? hotkeyNames.indexOf(name) : namedCount + predictedCount ? 9 : 10;
  const renderRow = (value, ...cells) =>
    el(value === browsedClass ? "tr.link.active" : "tr.link", { onclick: () => onBrowse(value) }, cells);
  const renderClass = ({ name, namedCount, predictedCount }) =>
    renderRow(
      name,
      el("td", hotkeyNames.includes(name) && el("kbd", hotkeyNames.indexOf(name) + 1)),
      el("td.class-name", { title: name }, name),
      el("td.number", namedCount ? formatNumber(namedCount) : ""),
      el("td.number.muted", formatEstimate(predictedCount)),
    );
  const namedCount = classes.reduce((sum, each) => sum + each.namedCount, 0);
  const sorted = classes.toSorted((a, b) => getRank(a) - getRank(b) || a.name.localeCompare(b.name));
  const status = !isTrained
    ? "Suggestions start once two classes have names."
    : isPublished
      ? "The counts use this classifier."
      : "The counts have your names, but not these suggestions.";
  return [
    el("", el("h2", `${formatNumber(namedCount)} of ${formatCount(trackCount, "track")} named`)),
    el(
      ".scroll",
      el(
        "table",
        createTableHead(["", "Class", "Named", "Suggested"], ["Named", "Suggested"]),
        el(
          "tbody",
          renderRow(undefined, el("td"), el("td", { colSpan: 3 }, "Most informative")),
          sorted.map(renderClass),
          renderRow(null, el("td"), el("td.warn", "Unnamed"), el("td"), el("td.number.warn", formatEstimate(unnamedCount))),
        ),
      ),
    ),
    el(
      "footer",
      browsedClass &&
        browsedClass !== NOT_AN_ANIMAL &&
        el("button.rename", { onclick: () => onRename(browsedClass) }, "Rename or merge this class"),
      el("p.muted", status),
      publishButton,
    ),
  ];
}
