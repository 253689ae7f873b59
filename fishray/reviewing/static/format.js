// Formatting of numbers, times and colours, and lookups in sorted arrays.

const PALETTE = ["#ffd14a", "#ff8a70", "#8cf0a0", "#ff96d6", "#82e2ff", "#ffac40", "#c8b0ff", "#def46e"];

export const FONT = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif";
export const getTrackColour = (track) => PALETTE[Math.abs(track) % PALETTE.length];
export const formatNumber = (value) => (value == null ? "–" : value.toLocaleString("en"));
export const formatCount = (count, noun, pluralNoun = `${noun}s`) =>
  `${formatNumber(count)} ${count === 1 ? noun : pluralNoun}`;
export const formatClassName = (name) => name ?? "unclassified";
/** A tag of at most 6 letters, such as "Aca pal", because full species names hide the neighbouring animals. */
export function abbreviateName(name) {
  const words = name.split(/[\s_]+/).map((word) => [...word]);
  const parts = words.length > 1 ? words.slice(-2).map((word) => word.slice(0, 3)) : [words[0].slice(0, 6)];
  return parts.map((letters) => letters.join("")).join(" ");
}
/** The form in which names are compared: without case, accents or separators. */
export const foldName = (name) =>
  name
    .normalize("NFKD")
    .replace(/\p{M}/gu, "")
    .toLowerCase()
    .replace(/[\s_-]+/g, " ")
    .trim();
export const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

/** Rounding never produces 0% or 100%; only the exact values do. */
export function formatPercent(count, total) {
  const percentage = (100 * count) / (total || 1);
  return percentage > 0 && percentage < 1 ? "<1%" : `${percentage < 100 ? Math.min(99, Math.round(percentage)) : 100}%`;
}

export function formatTime(seconds, decimals = 0) {
  const rounded = Number(seconds.toFixed(decimals));
  const [hours, minutes] = [Math.floor(rounded / 3600), Math.floor(rounded / 60) % 60];
  const secondsText = (rounded % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${secondsText}` : `${minutes}:${secondsText}`;
}

/** An estimate of working time. */
export function formatDuration(seconds) {
  return seconds < 5400 ? `${Math.max(1, Math.round(seconds / 60))} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Join `prefixes`, the track's box count and its mean score. A drawn track has score 1, which is omitted. */
export function describeTrack({ boxes, score }, ...prefixes) {
  const parts = [...prefixes, formatCount(boxes, "box", "boxes"), score < 1 && `score ${score.toFixed(2)}`];
  return parts.filter(Boolean).join(" · ");
}

/** Binary search for the index of the last value <= `target`; 0 if there is none. */
export function findFloorIndex(sortedValues, target) {
  let [low, high] = [0, sortedValues.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (sortedValues[middle] <= target) low = middle;
    else high = middle - 1;
  }
  return low;
}

export const isInRanges = (ranges, step) => ranges.some(([start, stop]) => start <= step && step < stop);
export const getCountAt = ({ countSteps, countValues }, step) => countValues[findFloorIndex(countSteps, step)];
