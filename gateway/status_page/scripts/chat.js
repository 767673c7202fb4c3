// The box to chat in. The conversation lives only in this page.

import { streamChat } from "./api.js";
import { byId, partsOf, setText, stamp } from "./dom.js";
import { counted } from "./format.js";

const AT_END_PX = 40;

const chat = partsOf("chat");
const prompt = byId("prompt");
let messages = [];
let running = null; // its AbortController

/** Keeps the end in view through a change, unless the reader has scrolled away from it. */
function following(change) {
  const { log } = chat;
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < AT_END_PX;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function addTurn(role, content) {
  const turn = stamp("turn");
  turn.root.className = role;
  turn.root.ariaLabel = role;
  setText(turn.content, content);
  chat.log.append(turn.root);
  chat.log.scrollTop = chat.log.scrollHeight;
  return turn;
}

function setRunning(controller) {
  if ([chat.send, chat.stop].includes(document.activeElement)) prompt.focus();
  running = controller;
  chat.send.hidden = Boolean(running);
  chat.stop.hidden = !running;
}

/** Streams the answer into `turn`, and returns a note on how it ended. */
async function receive(turn, conversation, signal) {
  const notes = [];
  for await (const { choices, usage } of streamChat(conversation, signal)) {
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    following(() => {
      if (content) turn.content.append(content);
      if (reasoning) turn.reasoning.append(reasoning);
      turn.thought.hidden = !turn.reasoning.hasChildNodes();
    });
    if (choices[0]?.finish_reason === "length") notes.push("The context is full");
    if (usage) notes.push(counted(usage.completion_tokens, "token"));
  }
  return notes.join(" · ");
}

async function ask(content) {
  const conversation = messages; // Clear replaces `messages`, and so disowns this answer
  const question = { role: "user", content };
  addTurn("user", content);
  const turn = addTurn("assistant", "");
  turn.root.ariaBusy = "true";
  setRunning(new AbortController());
  let note = "Stopped";
  try {
    note = await receive(turn, [...conversation, question], running.signal);
  } catch (error) {
    if (!running.signal.aborted) {
      note = `Failed: ${error.message}`;
      turn.note.className = "problem";
      prompt.value ||= turn.content.textContent ? "" : content; // for another try
    }
  }
  following(() => setText(turn.note, note));
  turn.root.ariaBusy = "false";
  // Many templates insist that turns alternate, so a question without an answer is left out.
  const answer = turn.content.textContent;
  if (answer) conversation.push(question, { role: "assistant", content: answer });
  setRunning(null);
}

chat.form.onsubmit = (event) => {
  event.preventDefault();
  const content = prompt.value.trim();
  if (running || !content) return;
  prompt.value = "";
  ask(content);
};
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  chat.form.requestSubmit();
};
chat.root.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
chat.stop.onclick = () => running?.abort();
chat.clear.onclick = () => {
  running?.abort();
  messages = [];
  chat.log.replaceChildren();
};
