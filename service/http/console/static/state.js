// What the page knows, and the polling that keeps it fresh.

import { call, modelPath, read, session } from "./api.js";
import { Tallies } from "./tally.js";
import { Traffic } from "./traffic.js";

export const LOG_BYTES = 200_000;
const POLL_MS = 1000;

export const state = {
  server: null,
  models: null,
  /** Folders of `--model-repository` that give no version, each with the reason. */
  faults: [],
  cache: null,
  /** Why the last poll failed. */
  trouble: null,
  /** The upload's options, as `[name, schema]`. Read at the start, so the form has them while the server is away. */
  uploadFields: null,
  signatures: new Map(),
  log: null,
  traffic: new Traffic(),
  tallies: new Tallies(),
  redraw() {},
};

/** `#/PAGE/MODEL/VERSION/TAB`, of which any ending may be left out. */
export function route() {
  const [, page = "", name, version, tab] = location.hash.split("/").map((part) => {
    try {
      return decodeURIComponent(part);
    } catch {
      return part;
    }
  });
  return { page, name: name || undefined, version, tab };
}

export const link = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;
export const isBuilding = (version) => !["ready", "failed"].includes(version.state);
/** A version that has an error and has not failed for good is tried again. */
export const isRetrying = (version) => Boolean(version.error) && version.state !== "failed";
export const identity = (version) => [version.name, version.version, version.created, version.engine?.key].join();

/** The model, version and tab that the address names, or implies. No other version stands in for one that it names. */
export function selection() {
  const { page, name, version: number, tab } = route();
  const model = page === "models" ? state.models?.find((each) => each.name === name) : undefined;
  const numbered = (n) => model?.versions.find((each) => each.version === n);
  const version = number ? numbered(Number(number)) : (numbered(model?.serving) ?? model?.versions.at(-1));
  return { model, version, tab: version?.state === "ready" ? (tab ?? "details") : "log" };
}

let [started, applied] = [0, 0];

/** An answer that a later one has overtaken is dropped. */
export async function refresh({ all = true } = {}) {
  const turn = ++started;
  try {
    const [server, listing, index, cache] = await Promise.all([
      read("admin/server"),
      all && read("admin/models"),
      all && read("v2/repository/index", "POST"),
      all && ["", "cache"].includes(route().page) && read("admin/engines"),
    ]);
    if (all && turn > applied) {
      applied = turn;
      state.models = listing.models;
      state.faults = index.filter((entry) => !listing.models.some((model) => model.name === entry.name));
      state.cache = cache || state.cache;
    }
    state.traffic.record(server, Date.now() / 1000);
    state.tallies.record(state.models ?? [], server, Date.now() / 1000);
    Object.assign(state, { server, trouble: null });
    await Promise.all([refreshSelection(), state.uploadFields ?? readUploadFields()]);
  } catch (error) {
    state.traffic.recordSilence(Date.now() / 1000);
    state.trouble = error.message;
  }
  state.redraw();
}

/** A failure leaves them unread until the next poll. */
async function readUploadFields() {
  const api = await read("openapi.json").catch(() => null);
  if (!api) return;
  const { properties } = api.paths["/admin/models/{name}"].post.requestBody.content["multipart/form-data"].schema;
  state.uploadFields = Object.entries(properties).filter(([, schema]) => (schema.items ?? schema).format !== "binary");
}

async function refreshSelection() {
  const { version, tab } = selection();
  if (!version) return;
  const [path, key] = [`admin/${modelPath(version.name, version.version)}`, identity(version)];
  if (tab === "log") {
    const text = await call("GET", `${path}/log?tail=${LOG_BYTES}`).then((r) => r.text(), (e) => e.message);
    if (selection().version && key === identity(selection().version)) state.log = { of: path, text };
  } else await readSignature(version);
}

/** One that is missing from the cache is asked for again only once the version has been loaded. */
export async function readSignature(version) {
  const known = state.signatures.get(identity(version));
  if (known && (!known.error || (known.status === 404 && !counted(version)?.loaded))) return;
  const failed = ({ message, status }) => ({ error: message, status });
  state.signatures.set(identity(version), await read(`admin/${modelPath(version.name, version.version)}/signature`).catch(failed));
}

/** What the server that answered last has counted for a version. */
export const counted = ({ name, version }) =>
  state.server.versions.find((each) => each.name === name && each.version === version);

export async function poll(tick = 0) {
  const isBusy = !state.models || state.models.some((model) => model.versions.some(isBuilding));
  try {
    if (session.token && !document.hidden) await refresh({ all: isBusy || tick % 2 === 0 });
  } finally {
    setTimeout(poll, POLL_MS, tick + 1);
  }
}
