// Checks a draft and sends it, and says truly what became of an upload that was cancelled.

import { call, modelPath, postParts } from "./api.js";
import { draftFor, forgetDraft, optionText } from "./draft.js";
import { notify } from "./feedback.js";
import { link, refresh, route, state } from "./state.js";

const WATCH_S = 60;
/** The draft that each version was sent from, so that one that fails can be corrected. */
const sentDrafts = new Map();

const isOpen = (draft) => route().page === "upload" && (route().name ?? "") === draft.target;

export async function sendUpload(draft) {
  if (draft.sending) return;
  const sending = { stop: new AbortController(), share: 0, isChecking: true, isCancelled: false };
  draft.change({ sending, wasSubmitted: true, advice: {}, fault: null });
  try {
    await draft.reading;
    const refusals = await draft.check().catch((error) => {
      throw new Error(`no file was sent: ${error.message}. The form is kept, so try again shortly`);
    });
    if (!Object.keys({ ...refusals, ...draft.faults }).length) await transmit(draft, sending);
  } catch (error) {
    draft.fault = error.message;
    if (!isOpen(draft)) notify(`the upload of ${draft.name} ended: ${error.message}`, "bad");
  }
  draft.change({ sending: null });
  if (isOpen(draft)) showFirstFault();
}

/** Once every byte has gone, the server makes the version anyway. The first press then waits to delete it. */
export function cancelUpload({ sending }) {
  if (sending.share < 1 || sending.isCancelled) sending.stop.abort();
  sending.isCancelled = true;
  state.redraw();
}

async function transmit(draft, sending) {
  const { name, parts, model } = draft;
  const onProgress = (share) => {
    sending.share = share;
    state.redraw();
  };
  sending.isChecking = false;
  const { version } = await postParts(`admin/${modelPath(name)}`, parts, onProgress, sending.stop.signal).catch((error) => {
    if (error.status) throw error;
    watchForVersion(name, model?.versions.at(-1).version ?? 0, parts);
    if (sending.share < 1) throw error;
    throw new Error(sending.isCancelled
      ? `it was too late to cancel: all the files had been sent, so look for a new version of ${name}`
      : `the server did not answer after all the files had been sent; look for a new version of ${name} before you send them again`);
  });
  if (sending.isCancelled) return withdraw(name, version);
  await refresh();
  sentDrafts.set(`${name}/${version}`, draft);
  forgetDraft(draft);
  notify(`uploaded version ${version} of ${name}`);
  if (isOpen(draft)) location.hash = link("models", name, version, "log");
}

async function withdraw(name, version) {
  await call("DELETE", `admin/${modelPath(name, version)}`).catch((error) => {
    throw new Error(`it was too late to cancel: version ${version} of ${name} was made, and could not be deleted: ${error.message}`);
  });
  await refresh();
  throw new Error(`the upload was cancelled. Its files had all arrived, so version ${version} of ${name} was made, and has been deleted`);
}

/** The last bytes of a broken upload may have been on their way, in which case it still becomes a version. */
async function watchForVersion(name, newest, parts) {
  const paths = parts.filter(([field]) => field === "model").map(([, , path]) => path).join();
  for (let second = 0; second < WATCH_S; second++) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    const isResent = draftFor(name).sending || draftFor().sending;
    const made = state.models.find((model) => model.name === name)?.versions
      .find(({ version, files }) => version > newest && files.join() === paths && !sentDrafts.has(`${name}/${version}`));
    if (made && !isResent) {
      return notify(`it was too late to stop the upload: it became version ${made.version} of ${name}. Delete that version if you do not want it`, "bad");
    }
  }
}

function showFirstFault() {
  const field = document.querySelector("main [aria-invalid=true]");
  field?.closest("details")?.setAttribute("open", "");
  field?.focus({ preventScroll: true });
  (field?.closest(".field, .card") ?? document.querySelector("main form [role=alert]"))?.scrollIntoView({ block: "center" });
}

/** Opens New version with a failed version's options, and its files if this page sent them, at any option that its error asks for. */
export function correctUpload({ name, version, options, staged, error }) {
  const { files = [], samples = null, labels = [] } = sentDrafts.get(`${name}/${version}`) ?? {};
  const sent = { ...options, serve: !staged };
  const edits = Object.fromEntries(state.uploadFields?.map(([field]) => [field, optionText(field, sent[field])]) ?? []);
  const asked = [...error.matchAll(/\bset `(\w+)`/gi)].map(([, field]) => field).find((field) => Object.hasOwn(edits, field));
  const draft = draftFor(name);
  if (!draft.sending) draft.change({ files, samples, labels, edits, refusals: {}, advice: asked ? { [asked]: error } : {}, fault: null });
  addEventListener("hashchange", showFirstFault, { once: true });
  location.hash = link("upload", name);
}
