// Calls the gateway, with the API key if there is one. URLs are relative, to suit any prefix.

import { recall, remember } from "./storage.js";

const STATUS_TIMEOUT_MS = 10_000;
const PRIVATE_SOCKET = /unix:[^"]*?\/moesplit-\w+\/(\w+)/g; // of `moesplit serve`

export class Unauthorized extends Error {}

/** With the HTTP status if there was one, and OpenAI's code. */
function failure(body, status) {
  const message = (body?.error?.message ?? `HTTP ${status}`).replace(PRIVATE_SOCKET, "local $1");
  return Object.assign(status === 401 ? new Unauthorized(message) : new Error(message), { status, code: body?.error?.code });
}

let key = recall("key") ?? "";

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  remember("key", key);
}

async function call(path, { headers = {}, ...options }) {
  // Not in Authorization, which a proxy may want for itself. A header's characters are bytes.
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  throw failure(await response.json().catch(() => null), response.status);
}

const post = (path, body, signal) =>
  call(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body), signal });

export async function getStatus() {
  const response = await call("status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  return JSON.parse((await response.text()).replace(PRIVATE_SOCKET, "local $1"));
}

export async function parseMarkdown(text) {
  return (await (await post("markdown", { text }, AbortSignal.timeout(STATUS_TIMEOUT_MS))).json()).nodes;
}

/** Yields the chunks of a chat completion. Throws if it fails or is cut short. */
export async function* streamChat(model, messages, signal) {
  const body = { model, messages, stream: true, stream_options: { include_usage: true } };
  const response = await post("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw failure(chunk, chunk.error.type === "server_error" ? 503 : 400);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the answer ended");
}
