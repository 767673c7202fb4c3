// What this tab keeps across a reload. A browser may forbid storage, and then nothing is kept.

const nameOf = (what) => `moesplit-${what}:${location.pathname}`;

export function recall(what) {
  try {
    return sessionStorage.getItem(nameOf(what));
  } catch {
    return null;
  }
}

export function remember(what, text) {
  try {
    sessionStorage.removeItem(nameOf(what));
    if (text) sessionStorage.setItem(nameOf(what), text);
  } catch {
    // It is forbidden, or full.
  }
}
