// The tree of the gateway, its attention services and their nodes.

import { partsOf, setBar, setState, setText, showList } from "./dom.js";
import { amount, count, counted, duration, percent, size } from "./format.js";

const [topology, gateway] = ["topology", "gateway"].map(partsOf);

function workOf(node) {
  const facts = [`${count(node.experts_held)} of ${count(node.experts_assigned)} experts`, `${percent(node.load)} busy`];
  if (node.exchanges) facts.push(`compute ${duration(node.compute_us / 1e6)}`, `hop ${duration(node.hop_us / 1e6)}`);
  if (node.losses) facts.push(`lost ${counted(node.losses, "time")}`);
  return facts.join(" · ");
}

function showNode(parts, node, isKnown) {
  const works = isKnown && !node.problem;
  setText(parts.name, node.name || "Node");
  setText(parts.address, node.address);
  setState(parts.state, isKnown ? node.state : "unknown");
  parts.held.hidden = !works;
  setBar(parts.held, node.memory_bytes && node.held_bytes / node.memory_bytes);
  setText(parts.memory, `${size(node.held_bytes)} of ${size(node.memory_bytes)}`);
  setText(parts.detail, works ? workOf(node) : "");
  setText(parts.problem, isKnown && node.problem ? `It ${node.problem}` : "");
}

function factsOf({ status, rates }) {
  const { activity, experts, cold_experts: cold, split, replicas } = status;
  const facts = [`${count(experts - cold)} of ${count(experts)} experts warm`];
  if (split === "width") facts.push("Split by width");
  if (replicas > 1) facts.push(counted(replicas, "replica"));
  if (activity) {
    const waiting = Math.max(0, activity.requests - activity.requests_running);
    facts.push(`${count(activity.requests_running)} running · ${count(waiting)} waiting`);
  }
  if (rates) facts.push(`${amount(rates.generated)} tokens/s`);
  return facts.join("\n");
}

function showService(parts, service) {
  setState(parts.state, service.state);
  setText(parts.address, service.address);
  setText(parts.detail, service.status ? factsOf(service) : "");
  setText(parts.problem, service.error);
  showList(parts.nodes, "node", service.nodes, (each, node) => showNode(each, node, Boolean(service.status)));
}

export function showTopology(services, isReachable) {
  setState(gateway.state, isReachable ? "ready" : "down");
  setText(gateway.detail, location.host);
  showList(topology.services, "service", services, showService);
}
