// The URL fragment holds the sequence, view and step, so that reloading, history and bookmarks work.

export const buildRouteHash = (sequence, view = "player") => `#${new URLSearchParams({ sequence, view })}`;

export function parseRoute() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const view = parameters.get("view") === "gallery" ? "gallery" : "player";
  const [step, track, time] = ["step", "track", "time"].map((name) =>
    Math.max(0, parseFloat(parameters.get(name)) || 0),
  );
  return {
    sequence: parameters.get("sequence"),
    page: location.hash.slice(1),
    view,
    step: Math.floor(step),
    track,
    time,
  };
}

export function storeStepInRoute(step) {
  const { sequence, view } = parseRoute();
  if (sequence !== null) history.replaceState(null, "", `${buildRouteHash(sequence, view)}&step=${step}`);
}
