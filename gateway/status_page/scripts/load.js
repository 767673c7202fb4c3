// Which counts the heat map shows: the nodes' own, or what they have gained since a click.

import { partsOf, setText } from "./dom.js";
import { showHeatmap } from "./heatmap.js";

const parts = partsOf("load");
let latest = null;
let source = null; // the run of the attention service that `latest` is from
let gained = null;

function show() {
  parts.root.hidden = !latest;
  if (!latest) return;
  setText(parts.period, `Layers by experts, since ${gained?.since ?? "the nodes started"}`);
  setText(parts.count, gained ? "Count all" : "Count from now");
  showHeatmap(gained?.tokens ?? latest.tokens, latest.first_layer);
}

export function showLoad({ status }) {
  const load = status?.expert_load ?? null;
  const instance = status?.activity?.instance_id;
  if (!load) {
    parts.root.hidden = true; // the counts are kept, since the next poll may succeed
    return;
  }
  if (instance !== source) gained = null;
  // A node that restarts or leaves takes its counts with it, which is no loss of recent work.
  gained?.tokens.forEach((row, layer) => {
    row.forEach((_, expert) => {
      row[expert] += Math.max(0, load.tokens[layer][expert] - latest.tokens[layer][expert]);
    });
  });
  [latest, source] = [load, instance];
  show();
}

parts.count.onclick = () => {
  const since = new Date().toLocaleTimeString();
  gained = gained ? null : { since, tokens: latest.tokens.map((row) => row.map(() => 0)) };
  show();
};
