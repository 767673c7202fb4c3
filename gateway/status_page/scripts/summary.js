// The top of the page: the model, one word for the whole, and what is wrong.

import { byId, setState, setText } from "./dom.js";
import { size } from "./format.js";

function stateOf(services) {
  if (services.every((service) => service.state === "ready")) return "ready";
  return services.some((service) => service.status?.ready) ? "degraded" : "not ready";
}

function troubleOf({ address, status }) {
  const name = `The attention service at ${address}`;
  if (!status) return `${name} does not answer.`;
  if (!status.ready) return `${name} is not ready: ${status.problem}`;
  const lost = status.nodes.filter(({ state }) => ["down", "refused"].includes(state));
  const troubles = lost.map((node) => `The node ${node.name || node.address} is ${node.state}, so the others do its work.`);
  if (status.missing_bytes) {
    troubles.push(`The nodes of ${address} lack ${size(status.missing_bytes)}, so some experts are read from disk.`);
  }
  return troubles.join("\n");
}

export function showHealth(state, notice = "") {
  setState(byId("health"), state);
  setText(byId("notice"), notice);
}

export function showSummary(services) {
  const model = [...new Set(services.map((service) => service.model).filter(Boolean))].join(", ");
  setText(byId("model"), model);
  document.title = model ? `${model} · moesplit` : "moesplit";
  showHealth(stateOf(services), services.map(troubleOf).filter(Boolean).join("\n"));
}
