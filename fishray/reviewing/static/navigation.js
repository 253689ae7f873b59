// The header of the campaign-wide screens, and the badge of a review status.

import { el } from "./dom.js";

const TABS = { deployments: "Deployments", queue: "Queue", species: "Species", audit: "Audit" };
export const STATUSES = {
  unreviewed: { label: "unreviewed", style: "muted", hint: "Only the model has counted this." },
  partial: { label: "partly reviewed", style: "warn", hint: "It has corrections, but MaxN may still change." },
  confirmed: { label: "confirmed", style: "good", hint: "MaxN was checked, and no question is left." },
};

/** `content` is placed at the right end. */
export function renderNavigation(activeTab, ...content) {
  const renderTab = ([id, label]) => el(id === activeTab ? "a.active" : "a", { href: `#${id}` }, label);
  return el("header.top", el("span.brand", "fishray"), el("nav.tabs", Object.entries(TABS).map(renderTab)), content);
}

export function renderStatusBadge(status) {
  const { label, style, hint } = STATUSES[status];
  return el(`span.badge.status.${style}`, { title: hint }, label);
}
