// Changes the page in place, so that focus and selections last. Data only ever becomes text.

/** The elements within `root`, by their `data-part`. */
function partsWithin(root) {
  const parts = [...root.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]);
  return { root, ...Object.fromEntries(parts) };
}

export const byId = (id) => document.getElementById(id);
export const partsOf = (id) => partsWithin(byId(id));
export const stamp = (id) => partsWithin(byId(id).content.firstElementChild.cloneNode(true));

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setState(element, state) {
  setText(element, state);
  element.dataset.state = state;
}

/** Sizes the stretches of the bar within `root`, each from 0 to 1. */
export function setBar(root, ...shares) {
  root.querySelectorAll(".bar i").forEach((stretch, index) => {
    stretch.style.width = `${100 * (shares[index] || 0)}%`;
  });
}

const stamped = new WeakMap();

/** Gives `parent` one copy of a template for each item, and has `fill` bring each up to date. */
export function showList(parent, templateId, items, fill) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) {
    const parts = stamp(templateId);
    stamped.set(parent.appendChild(parts.root), parts);
  }
  items.forEach((item, index) => fill(stamped.get(parent.children[index]), item));
}
