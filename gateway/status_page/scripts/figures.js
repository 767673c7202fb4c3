// The cards of figures: speed, a step's time, the caches, and the experts on the device.

import { partsOf, setBar, setText, showList } from "./dom.js";
import { NONE, amount, count, duration, percent, size } from "./format.js";
import { HISTORY_S, STEP_PARTS } from "./service.js";

const [speed, step, cache, device] = ["speed", "step", "cache", "device"].map(partsOf);

function showSpeed({ rates, history }) {
  const peak = Math.max(0, ...history.map((each) => each.generated));
  setText(speed.generated, rates ? amount(rates.generated) : NONE);
  setText(speed.detail, rates ? `${amount(rates.computed)} with prompts · peak ${amount(peak)}` : "No rate yet");
  const { width, height } = speed.line.ownerSVGElement.viewBox.baseVal;
  const points = history.map(({ at, generated }) => [
    width * (1 - (rates.at - at) / HISTORY_S),
    height * (1 - (0.95 * generated) / (peak || 1)),
  ]);
  const outline = points.length ? [[points[0][0], height], ...points, [width, height]] : [];
  speed.line.setAttribute("points", points.join(" "));
  speed.area.setAttribute("points", outline.join(" "));
}

function showStep(mean) {
  const seconds = mean?.seconds ?? [];
  const whole = seconds.reduce((sum, part) => sum + part, 0);
  setText(step.whole, mean ? duration(whole) : NONE);
  setText(step.period, mean?.period ?? "");
  setBar(step.root, ...seconds.map((part) => part / whole));
  STEP_PARTS.forEach((part, index) => {
    setText(step[part], mean ? `${duration(seconds[index])} · ${percent(seconds[index] / whole)}` : NONE);
  });
}

function showPool(parts, [name, use]) {
  const { capacity, used, cached } = use ?? {};
  setText(parts.share, use ? percent((used + cached) / capacity) : NONE);
  setText(parts.name, use ? `of ${count(capacity)} ${name}` : "");
  setBar(parts.root, used / capacity, cached / capacity);
  for (const [part, value] of Object.entries({ used, cached, free: capacity - used - cached })) {
    setText(parts[part], use ? count(Math.max(0, value)) : NONE);
  }
}

function showDeviceExperts(status) {
  const experts = status?.device_experts;
  device.root.hidden = !(experts?.slots || experts?.buffer_bytes);
  if (device.root.hidden) return;
  const rate = experts.hits / (experts.hits + experts.misses);
  setText(device.rate, Number.isNaN(rate) ? NONE : percent(rate));
  setBar(device.root, rate);
  setText(device.cached, `${percent(experts.slots / status.experts)} · ${size(experts.cache_bytes)}`);
  setText(device.fills, `${count(experts.fills)} · ${size(experts.filled_bytes)}`);
  setText(device.streamed, size(experts.streamed_bytes));
}

export function showFigures(service) {
  const activity = service.status?.activity;
  const pools = [["KV pages", activity?.kv_pages]];
  if (activity?.states) pools.push(["recurrent states", activity.states]);
  showSpeed(service);
  showStep(service.step);
  showList(cache.pools, "pool", pools, showPool);
  showDeviceExperts(service.status);
}
