// Shows a model's Markdown. Elements come from a fixed list, and none of them runs or loads anything.

import { parseMarkdown } from "./api.js";
import { stamp } from "./dom.js";

const TAGS = new Set("a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p s strong table tbody td th thead tr ul".split(" "));
const PAUSE_MS = 150;

async function copy(block) {
  // A page on plain HTTP has no clipboard API, unless it is on loopback.
  getSelection().selectAllChildren(block.code);
  try {
    await navigator.clipboard.writeText(block.code.textContent);
  } catch {
    if (!document.execCommand("copy")) return; // it stays selected
  }
  getSelection().removeAllRanges();
  block.copy.textContent = "Copied";
}

function codeBlock(text) {
  const block = stamp("code");
  block.code.textContent = text;
  block.copy.onclick = () => copy(block);
  block.copy.onblur = () => (block.copy.textContent = "Copy");
  return block.root;
}

function build(node) {
  if (typeof node === "string") return node;
  if (node.tag === "pre") return codeBlock(node.children.join(""));
  const element = document.createElement(TAGS.has(node.tag) ? node.tag : "span");
  if (node.tag === "a" && /^https?:\/\//i.test(node.href)) {
    Object.assign(element, { href: node.href, title: node.href, target: "_blank", rel: "noopener noreferrer" });
  }
  if (node.tag === "ol" && node.start) element.start = node.start;
  for (const child of node.children) element.append(build(child));
  return element;
}

/** A text that grows. It shows as it is until the gateway has parsed it, and if that fails. */
export class Markdown {
  text = "";
  #parsed = "";
  #shown = []; // each block's tree, as JSON
  #isParsing = false;
  #element;
  #change;

  /** `change` is given each change of the element to make. */
  constructor(element, change) {
    this.#element = element;
    this.#change = change;
  }

  append(text) {
    this.text += text;
    if (!this.#shown.length) this.#change(() => this.#element.append(text));
    if (!this.#isParsing) this.#catchUp();
  }

  async #catchUp() {
    this.#isParsing = true;
    while (this.#parsed !== this.text) {
      this.#parsed = this.text;
      const nodes = await parseMarkdown(this.#parsed).catch(() => []);
      this.#change(() => this.#show(nodes));
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS + this.text.length / 100));
    }
    this.#isParsing = false;
  }

  /** Blocks that have not changed stay, so that a selection or a click in them is not lost. */
  #show(nodes) {
    const element = this.#element;
    const trees = nodes.map((node) => JSON.stringify(node));
    let kept = 0;
    while (kept < trees.length && trees[kept] === this.#shown[kept]) kept += 1;
    while (element.childNodes.length > kept) element.lastChild.remove();
    for (const node of nodes.slice(kept)) element.append(build(node));
    if (!nodes.length) element.append(this.text);
    element.classList.toggle("rendered", nodes.length > 0);
    this.#shown = trees;
  }
}
