// Counts what a canary and its default have answered, over one period: since this page first saw them together.

import { percentiles } from "./traffic.js";

const NOTHING = { requests: 0, failures: 0, latency_counts: [] };

export class Tallies {
  #tallies = new Map();

  /** Takes the models, and one server's counts. */
  record(models, server, at) {
    this.#tallies = new Map(models.filter((model) => model.canary && model.default).map((model) =>
      [key(model), this.of(model) ?? new Tally(model, at)]));
    for (const tally of this.#tallies.values()) tally.record(server, at);
  }

  of(model) {
    return this.#tallies.get(key(model));
  }
}

const key = ({ name, default: number, canary }) => [name, number, canary?.version].join();

class Tally {
  /** By id, since a count is only ever compared with the same server's. */
  #servers = new Map();
  #name;
  #began;
  #totals;
  seconds = 0;

  constructor({ name, default: number, canary }, at) {
    [this.#name, this.#began] = [name, at];
    this.#totals = new Map([number, canary.version].map((each) => [each, { requests: 0, failures: 0, latencies: new Map() }]));
  }

  record({ id, clock_seconds: clock, versions }, at) {
    const before = this.#servers.get(id);
    if (clock <= before?.clock) return;
    const counts = new Map(before?.counts);
    for (const now of versions.filter((each) => each.name === this.#name && this.#totals.has(each.version))) {
      if (before) add(this.#totals.get(now.version), counts.get(now.version) ?? NOTHING, now);
      counts.set(now.version, now);
    }
    this.#servers.set(id, { clock, counts });
    this.seconds = at - this.#began;
  }

  figures(version) {
    const { requests, failures, latencies } = this.#totals.get(version);
    const [p50, p95] = percentiles([0.5, 0.95], [...latencies]);
    return { requests, failures, p50, p95 };
  }
}

/** Adds nothing where a count has fallen, since what came between is unknown. */
function add(total, before, now) {
  if (now.requests < before.requests || now.failures < before.failures) return;
  total.requests += now.requests - before.requests;
  total.failures += now.failures - before.failures;
  const earlier = new Map(before.latency_counts);
  for (const [seconds, count] of now.latency_counts) {
    const added = count - (earlier.get(seconds) ?? 0);
    if (added > 0) total.latencies.set(seconds, (total.latencies.get(seconds) ?? 0) + added);
  }
}
