// The box to chat in. The conversation lives only in this tab.

import { streamChat } from "./api.js";
import { byId, partsOf, setText, stamp } from "./dom.js";
import { amount, counted } from "./format.js";
import { Attachments, pictureOf } from "./images.js";
import { Markdown } from "./markdown.js";
import { recall, remember } from "./storage.js";

const AT_END_PX = 40;
const MOST_SAVED = 2e6; // characters. Browsers keep a few million
const FULL = "The context is full. Clear the chat, or start the server with a larger --context.";
const ADVICE = {
  401: "Reload the page, and give the API key again.",
  404: "Choose one of the models above.",
  413: "Send a shorter message.",
  429: "The server is busy. Try again in a moment.",
  503: "The server is not ready. The top of the page says why; try again when it is.",
};

const chat = partsOf("chat");
const prompt = byId("prompt");
const attachments = new Attachments(chat);
let turns = []; // each has its role, content, images, reasoning and note
let served = {}; // the model to ask, and its context
let running = null; // its AbortController

/** Keeps the end in view through a change, unless the reader has scrolled away from it. */
function following(change) {
  const { log } = chat;
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < AT_END_PX;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function addTurn(turn) {
  const parts = stamp("turn");
  const answer = new Markdown(parts.content, following);
  parts.root.className = turn.role;
  parts.root.ariaLabel = turn.role;
  if (turn.role === "user") setText(parts.content, turn.content);
  else if (turn.content) answer.append(turn.content);
  parts.images.append(...(turn.images ?? []).map(pictureOf));
  setText(parts.reasoning, turn.reasoning ?? "");
  parts.thought.hidden = !turn.reasoning;
  showNote(parts, turn);
  turns.push(turn);
  chat.log.append(parts.root);
  chat.log.scrollTop = chat.log.scrollHeight;
  return { ...parts, answer };
}

function showNote(parts, { note = "", hasFailed }) {
  setText(parts.note, note);
  parts.note.className = hasFailed ? "problem" : "quiet";
}

/** Many templates insist that turns alternate, so a question without an answer is left out. */
function history() {
  const isAnswered = (turn, index) => (turn.role === "user" ? turns[index + 1] : turn)?.content;
  return turns.filter(isAnswered).map(messageOf);
}

function messageOf({ role, content, images = [] }) {
  const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: images.length ? [...pictures, { type: "text", text: content }] : content };
}

function save() {
  const whole = JSON.stringify(turns);
  const withoutImages = () => JSON.stringify(turns.map((turn) => ({ ...turn, images: [] })));
  remember("chat", whole.length < MOST_SAVED ? whole : withoutImages());
}

function adviceFor({ code, status, message }) {
  if (code === "context_length_exceeded") return `Failed: this does not fit. ${FULL}`;
  const advice = status ? ADVICE[status] : "Check that the server is running, and try again.";
  return `Failed: ${message}${advice ? `\n${advice}` : ""}`;
}

function setRunning(controller) {
  if ([chat.send, chat.stop].includes(document.activeElement)) prompt.focus();
  running = controller;
  chat.send.hidden = Boolean(running);
  chat.stop.hidden = !running;
}

/** Streams the answer into `turn`, and returns a note on how it ended. */
async function receive(turn, parts, messages, signal) {
  const notes = [];
  let wasCut = false;
  for await (const { choices, usage, timings } of streamChat(served.model, messages, signal)) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    if (content) {
      turn.content += content;
      parts.answer.append(content);
    }
    if (reasoning) {
      turn.reasoning += reasoning;
      following(() => {
        parts.reasoning.append(reasoning);
        parts.thought.hidden = false;
      });
    }
    wasCut ||= choices[0]?.finish_reason === "length";
    if (!usage) continue;
    if (wasCut) notes.push(usage.total_tokens < served.context ? "The server allows no longer answer" : FULL);
    notes.push(counted(usage.completion_tokens, "token"));
    if (timings?.predicted_per_second) notes.push(`${amount(timings.predicted_per_second)} tokens/s`);
  }
  return notes.join(" · ");
}

async function ask(content, images) {
  const question = { role: "user", content, images };
  const messages = [...history(), messageOf(question)];
  const turn = { role: "assistant", content: "", reasoning: "" };
  addTurn(question);
  const parts = addTurn(turn);
  parts.root.ariaBusy = "true";
  turn.note = "Stopped"; // also if the page is left meanwhile
  setRunning(new AbortController());
  try {
    turn.note = await receive(turn, parts, messages, running.signal);
  } catch (error) {
    if (!running.signal.aborted) {
      Object.assign(turn, { note: adviceFor(error), hasFailed: true });
      prompt.value ||= turn.content ? "" : content; // for another try
      if (!turn.content) images.forEach((url) => attachments.add(url));
    }
  }
  following(() => showNote(parts, turn));
  parts.root.ariaBusy = "false";
  save();
  setRunning(null);
}

export function chatWith({ model, status }) {
  served = { model, context: status?.model?.context_tokens };
  chat.attach.hidden = !status?.model?.takes_images;
}

chat.form.onsubmit = (event) => {
  event.preventDefault();
  const content = prompt.value.trim();
  const images = attachments.urls;
  if (running || !(content || images.length)) return;
  prompt.value = "";
  attachments.clear();
  ask(content, images);
};
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  chat.form.requestSubmit();
};
chat.root.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
chat.stop.onclick = (event) => {
  // Stop takes the place of Send, so it also gets the second half of a double click on that.
  if (event.detail < 2) running?.abort();
};
chat.clear.onclick = () => {
  running?.abort();
  turns = [];
  attachments.clear();
  save();
  chat.log.replaceChildren();
};
addEventListener("pagehide", save);
JSON.parse(recall("chat") ?? "[]").forEach(addTurn);
