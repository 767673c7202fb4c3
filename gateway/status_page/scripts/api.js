// Calls the gateway, with the API key if there is one. URLs are relative, to suit any prefix.

const STORED_AS = `moesplit-key:${location.pathname}`;
const STATUS_TIMEOUT_MS = 10_000;

export class Unauthorized extends Error {}

/** A browser may forbid storage, and then the key lasts only until a reload. */
function withStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem(STORED_AS)) ?? "";

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  withStorage((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
}

async function call(path, { headers = {}, ...options }) {
  // Not in Authorization, which a proxy may want for itself. A header's characters are bytes.
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `HTTP ${response.status}`;
  throw response.status === 401 ? new Unauthorized(message) : new Error(message);
}

export async function getStatus() {
  return (await call("status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) })).json();
}

/** Yields the chunks of a chat completion. Throws if it fails or is cut short. */
export async function* streamChat(messages, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the answer ended");
}
