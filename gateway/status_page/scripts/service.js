// What is known of one attention service over time: turns its totals into rates.

export const HISTORY_S = 60;
export const STEP_PARTS = ["attention", "hop", "experts"];
const RATE_S = 2;
const STEP_S = 5;
// Across a longer gap, as while the tab was hidden, an average would pass for the present rate.
const LONGEST_GAP_S = 15;

/** The mean seconds in each part of the steps since `before`, or null if there were none. */
function meanStep(now, before) {
  const steps = now.steps - (before?.steps ?? 0);
  const mean = (part) => (now[`${part}_s`] - (before?.[`${part}_s`] ?? 0)) / steps;
  return steps > 0 ? STEP_PARTS.map(mean) : null;
}

export class Service {
  status = null; // while it answers
  error = "";
  model = "";
  nodes = []; // the last that it named, so that they stay in view while it is away
  rates = null;
  history = []; // of rates
  step = null;
  #samples = [];

  constructor(address) {
    this.address = address;
  }

  get state() {
    if (!this.status) return this.error ? "unreachable" : "unknown";
    if (!this.status.ready) return "not ready";
    const lacksNode = this.nodes.some((node) => ["down", "refused"].includes(node.state));
    return lacksNode || this.status.missing_bytes ? "degraded" : "ready";
  }

  /** Takes its entry in the gateway's status, or an empty one if the gateway is away. */
  update({ status = null, error, model }) {
    this.status = status;
    this.error = error ?? "";
    this.model = model ?? this.model;
    this.nodes = status?.nodes ?? this.nodes;
    const now = status?.activity;
    const last = this.#samples.at(-1);
    if (!now || now.instance_id !== last?.instance_id || now.uptime_s - last.uptime_s > LONGEST_GAP_S) {
      this.#samples = [];
      this.history = [];
      this.rates = null;
      const seconds = now && meanStep(now);
      this.step = seconds ? { seconds, period: "since the start" } : null;
    } else {
      this.#measure(now);
    }
    if (now) this.#samples = [...this.#samples.slice(-2 * STEP_S), now];
  }

  /** The oldest sample within about so many seconds of `now`, or else the latest. */
  #before(now, seconds) {
    return this.#samples.find((each) => now.uptime_s - each.uptime_s < seconds + 0.5) ?? this.#samples.at(-1);
  }

  #measure(now) {
    const before = this.#before(now, RATE_S);
    const rate = (name) => (now[name] - before[name]) / (now.uptime_s - before.uptime_s);
    this.rates = { at: now.uptime_s, generated: rate("generated_tokens"), computed: rate("computed_tokens") };
    this.history = [...this.history.filter(({ at }) => now.uptime_s - at <= HISTORY_S), this.rates];
    if (now.steps > this.#samples.at(-1).steps) {
      this.step = { seconds: meanStep(now, this.#before(now, STEP_S)), period: "at present" };
    } else if (this.step?.period === "at present") {
      this.step.period = "when last busy";
    }
  }
}
