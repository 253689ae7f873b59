// A command is {id, group, label, keys, run, isEnabled?, isRepeatable?, ignoresDoubleClick?}.
// It defines shortcuts, buttons and help.

import { el } from "./dom.js";

const IS_MAC = /Mac|iPad/.test(navigator.platform);
const KEY_LABELS = {
  ArrowLeft: "←",
  ArrowRight: "→",
  ArrowUp: "↑",
  ArrowDown: "↓",
  " ": "Space",
  Escape: "Esc",
  Delete: "Del",
  PageUp: "PgUp",
  PageDown: "PgDn",
  Mod: IS_MAC ? "⌘" : "Ctrl",
};

const getKeyLabels = (keys) => keys.split(/\+(?=.)/).map((key) => KEY_LABELS[key] ?? key);
export const renderKeyCaps = (keys) => getKeyLabels(keys).map((name) => el("kbd", name));

/** Shift and AltGr are ignored for symbols such as ? and [, because keyboard layouts need them to type those. */
function getShortcut(event) {
  const isSymbol = /^[^a-z ]$/i.test(event.key);
  if (event.altKey && !isSymbol) return null;
  const modifiers = [
    (event.ctrlKey || event.metaKey) && !event.altKey && "Mod",
    event.shiftKey && !isSymbol && "Shift",
  ];
  return [...modifiers.filter(Boolean), event.key.length === 1 ? event.key.toUpperCase() : event.key].join("+");
}

export function handleKey(event, commands) {
  if (event.defaultPrevented || event.target.closest("#screen :is(input, select), dialog[open]")) return;
  if (event.target.closest("button:focus-visible, a:focus-visible") && [" ", "Enter"].includes(event.key)) return;
  const keys = getShortcut(event);
  const command = commands.find((candidate) => candidate.keys.includes(keys));
  if (!command) return;
  event.preventDefault();
  if (command.isRepeatable || !event.repeat) command.run(keys);
}

/** Create the button of the command `id`. A click does not focus it, so that Space still toggles playback. */
export function createButton(commands, id, content, { showShortcut = true, variant = "plain" } = {}) {
  const command = commands.find((candidate) => candidate.id === id);
  const properties = {
    title: `${command.label} (${getKeyLabels(command.keys[0]).join("+")})`,
    disabled: command.isEnabled?.() === false,
    onclick: (event) => (command.ignoresDoubleClick && event.detail > 1) || command.run(command.keys[0]),
    onmousedown: (event) => event.preventDefault(),
    "data-command": command.id,
  };
  return el(`button.${variant}`, properties, content, showShortcut && renderKeyCaps(command.keys[0]));
}
