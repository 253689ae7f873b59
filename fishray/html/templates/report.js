// Filtering, sorting, pagination and printing. Without this script the page shows every deployment and class.
const PAGE_SIZE = 40;
const [list, searchInput, sortSelect, moreButton, statusText, classInput, allClassesButton] =
  ["list", "search", "order", "more", "shown", "class-search", "all-classes"].map((id) => document.getElementById(id));
const normalizeText = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase().replace(/[^\S\n]+/g, " ").trim();
const entries = [...list.querySelectorAll(".deployment")].map((row) => ({
  row,
  statuses: row.dataset.statuses.split("|"),
  classes: normalizeText(row.dataset.classes).split("\n"),
  words: normalizeText(`${row.dataset.words}\n${row.dataset.classes}`),
}));
const statuses = new Set(["complete", "reviewed", "confirmed", ...entries.flatMap((entry) => entry.statuses)]);
const classes = new Set(entries.flatMap((entry) => entry.classes));
let limit = PAGE_SIZE;

// A number matches a whole number, so that 2 finds "drop-02" but neither "drop-20" nor a date in 2024.
function matchesWord(entry, word, allowsPartialNumber) {
  if (statuses.has(word)) return entry.statuses.includes(word) || entry.words.split(/\s/).includes(word);
  if (word.length >= 4 && entry.row.dataset.date.startsWith(word)) return true;
  if (allowsPartialNumber || !/^\d+$/.test(word)) return entry.words.includes(word);
  return (entry.words.match(/\d+/g) ?? []).some((digits) => Number(digits) === Number(word));
}

function findEntries(text) {
  if (statuses.has(text) && text.includes(" ")) return entries.filter((entry) => entry.statuses.includes(text));
  const className = text.match(/^"(.+)"$/)?.[1];
  if (classes.has(className)) return entries.filter((entry) => entry.classes.includes(className));
  const filter = (isPartial) => entries.filter((entry) => text.split(" ").every((word) => matchesWord(entry, word, isPartial)));
  const matches = filter(false);
  return matches.length ? matches : filter(true);
}

function renderList() {
  const sortKey = sortSelect.value;
  const matches = findEntries(normalizeText(searchInput.value)).map((entry) => entry.row).sort((a, b) => b.dataset[sortKey] - a.dataset[sortKey]);
  if (entries.length) list.replaceChildren(...matches.slice(0, limit));
  statusText.textContent = `Showing ${Math.min(limit, matches.length).toLocaleString("en")} of ${matches.length.toLocaleString("en")}`;
  if (matches.length < entries.length) statusText.textContent += ` that match ${searchInput.value.trim()}`;
  moreButton.hidden = matches.length <= limit;
  statusText.parentElement.hidden = matches.length === entries.length && moreButton.hidden;
}

function setLimit(count) {
  limit = count;
  renderList();
}

// In a long report, images are loaded lazily when their deployment is expanded.
function loadImages(element) {
  for (const image of element.querySelectorAll("img:not([src])")) image.src = image.dataset.src;
}

function expandForPrinting() {
  const previousLimit = limit;
  setLimit(Infinity);
  const closed = [...document.querySelectorAll("details:not([open])")];
  for (const details of closed) details.open = true;
  loadImages(list);
  const restore = () => {
    for (const details of closed) details.open = false;
    setLimit(previousLimit);
  };
  addEventListener("afterprint", restore, { once: true });
}

function setClassesCollapsed(isCollapsed) {
  document.querySelector("#classes table").classList.toggle("collapsed", isCollapsed);
  allClassesButton.parentElement.hidden = !isCollapsed;
}

function filterClasses() {
  const words = normalizeText(classInput.value).split(" ");
  for (const row of document.querySelectorAll("#classes tbody tr")) {
    row.hidden = !words.every((word) => normalizeText(row.cells[0].textContent).includes(word));
  }
  setClassesCollapsed(!words[0]);
}

function showClassDeployments(event) {
  if (!event.target.dataset.class) return;
  searchInput.value = `"${event.target.dataset.class}"`;
  setLimit(PAGE_SIZE);
}

list.addEventListener("toggle", (event) => loadImages(event.target), true);
searchInput.addEventListener("input", () => setLimit(PAGE_SIZE));
sortSelect.addEventListener("change", () => setLimit(PAGE_SIZE));
moreButton.addEventListener("click", () => setLimit(limit * 2));
document.getElementById("classes")?.addEventListener("click", showClassDeployments);
addEventListener("beforeprint", expandForPrinting);
if (classInput) {
  classInput.hidden = false;
  classInput.addEventListener("input", filterClasses);
  allClassesButton.addEventListener("click", () => setClassesCollapsed(false));
  setClassesCollapsed(true);
}
renderList();
