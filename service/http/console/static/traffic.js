// Turns the servers' running counts into rates. Behind a balancer each poll may reach another server,
// so a count is only ever compared with the same server's, and the rates are added.

import { Pace } from "./pace.js";

const KEPT_S = 300;
export const GAP_S = 10;
/** A server is taken to be gone once it has missed this many polls for each server known. */
const PATIENCE = 4;
const COUNTS = ["requests", "failures", "batches", "batch_rows"];
const UNKNOWN = { requests: null, failures: null, p50: null, p95: null, batch: null };

export class Traffic {
  /** By id: when it last answered, a meter for each version, and the rates that it is assumed to keep up. */
  #servers = new Map();
  /** One for each poll, with each server's rates at that time. One with no rates is a gap. */
  #points = [];
  #answeredAt;
  /** The series that have been asked for since the last poll. A page is redrawn at every key. */
  #series = new Map();

  /** How many servers the newest figures add up. */
  get serverCount() {
    return this.#points.at(-1)?.rates.size ?? 0;
  }

  record(answer, at) {
    if (at - this.#answeredAt > GAP_S) this.#servers.clear();
    const before = this.#servers.get(answer.id);
    if (answer.clock_seconds - before?.clock < 0.5) return;
    // A newcomer may be a restart of any other server, whose traffic would then count twice.
    if (!before) this.#doubtAll();
    this.#answeredAt = at;
    this.#addPoint(at);
    const { meters, rates } = measure(before?.meters, answer);
    this.#servers.set(answer.id, { at, clock: answer.clock_seconds, meters, rates: before && rates, missed: -1 });
    if (before) for (const point of this.#since(before.at)) point.rates.set(answer.id, rates);
    // The others are assumed to carry on as they were, until they answer or are given up on.
    for (const [id, server] of this.#servers) {
      if (++server.missed > PATIENCE * this.#servers.size) {
        this.#doubt(id);
        this.#servers.delete(id);
      } else if (server.rates) this.#points.at(-1).rates.set(id, server.rates);
    }
  }

  /** Notes a poll that no server answered. */
  recordSilence(at) {
    this.#doubtAll();
    this.#addPoint(at);
  }

  /** For one version, one model, or all. In a gap every figure is null; where nothing ran, latency and batch size are. */
  series(name, version) {
    const key = `${name ?? ""}/${version ?? ""}`;
    const isWanted = (rate) => rate.name === (name ?? rate.name) && rate.version === (version ?? rate.version);
    const describe = ({ at, rates }) => ({ at, ...(rates.size ? figures([...rates.values()], isWanted) : UNKNOWN) });
    if (!this.#series.has(key)) this.#series.set(key, this.#points.map(describe));
    return this.#series.get(key);
  }

  #addPoint(at) {
    this.#series.clear();
    this.#points = [...this.#points.filter((point) => point.at > at - KEPT_S), { at, rates: new Map() }];
  }

  /** Takes back what was assumed of a server since it last answered. Its next answer fills that time in. */
  #doubt(id) {
    const server = this.#servers.get(id);
    for (const point of this.#since(server.at)) point.rates.delete(id);
    server.rates = null;
  }

  #doubtAll() {
    for (const id of this.#servers.keys()) this.#doubt(id);
  }

  #since(at) {
    return this.#points.filter((point) => point.at > at);
  }
}

/** A version that has just appeared, or whose counts fell, has no rate until the next poll. */
function measure(earlier, { versions, clock_seconds: now }) {
  const [meters, rates] = [new Map(), []];
  for (const counts of versions) {
    const key = `${counts.name}/${counts.version}`;
    const meter = earlier?.get(key);
    const carriesOn = meter && COUNTS.every((count) => counts[count] >= meter.counts[count]);
    meters.set(key, carriesOn ? meter : new VersionMeter(counts, now));
    if (carriesOn) rates.push(meter.record(counts, now));
  }
  return { meters, rates };
}

/** One version on one server. Between sparse requests, its latency and batch size stay those of the last. */
class VersionMeter {
  #requests;
  #failures;
  #latest = { latencies: [], rows: 0, batches: 0 };

  constructor(counts, now) {
    this.counts = counts;
    this.#requests = new Pace(counts.requests, now, now - (counts.idle_seconds ?? Infinity));
    this.#failures = new Pace(counts.failures, now);
  }

  record(counts, now) {
    const { name, version } = counts;
    if (counts.requests > this.counts.requests) this.#latest = perRequest(this.counts, counts);
    this.counts = counts;
    const requests = this.#requests.record(counts.requests, now, now - counts.idle_seconds);
    return { name, version, requests, failures: this.#failures.record(counts.failures, now), ...this.#latest };
  }
}

/** What was added between two polls, for each request: the share that took each time, rows and batches. */
function perRequest(before, after) {
  const requests = after.requests - before.requests;
  const earlier = new Map(before.latency_counts);
  return {
    latencies: after.latency_counts
      .map(([seconds, count]) => [seconds, (count - (earlier.get(seconds) ?? 0)) / requests])
      .filter(([, share]) => share > 0),
    rows: (after.batch_rows - before.batch_rows) / requests,
    batches: (after.batches - before.batches) / requests,
  };
}

function figures(ratesByServer, isWanted) {
  const found = ratesByServer.flatMap((rates) => rates.filter(isWanted));
  const sum = (pick) => found.reduce((total, rate) => total + pick(rate), 0);
  const batches = sum((rate) => rate.batches * rate.requests);
  const [p50, p95] = percentiles([0.5, 0.95], found.filter((rate) => rate.requests)
    .flatMap(({ latencies, requests }) => latencies.map(([seconds, share]) => [seconds, share * requests])));
  return {
    requests: sum((rate) => rate.requests),
    failures: sum((rate) => rate.failures),
    p50,
    p95,
    batch: batches ? sum((rate) => rate.rows * rate.requests) / batches : null,
  };
}

/** For each share, the shortest latency that this share of the requests did not exceed. Takes `[seconds, weight]`. */
export function percentiles(shares, latencies) {
  const weighed = latencies.toSorted(([a], [b]) => a - b);
  const total = weighed.reduce((sum, [, weight]) => sum + weight, 0);
  return shares.map((share) => {
    let reached = 0;
    return weighed.find(([, weight]) => (reached += weight) >= share * total)?.[0] ?? null;
  });
}
