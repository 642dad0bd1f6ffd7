// What has been put into an upload form. Each model's New version has a draft of its own, as has Upload.

import { call } from "./api.js";
import { baseName, isOnnx, survey } from "./files.js";
import { exactBytes } from "./format.js";
import { readOutline } from "./onnx.js";
import { readSignature, state } from "./state.js";

const NAME = /^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$/;
const SIZES = ["workspace"];
const drafts = new Map();

/** The draft for a model's next version or, with no name, for any model. */
export function draftFor(target = "") {
  if (!drafts.has(target)) drafts.set(target, new Draft(target));
  return drafts.get(target);
}

export const forgetDraft = (draft) => drafts.get(draft.target) === draft && drafts.delete(draft.target);

/** An option's value, from a version's status or from the schema, as it is typed. */
export function optionText(name, value) {
  if (Array.isArray(value)) return value.join("\n");
  return SIZES.includes(name) && Number(value) ? exactBytes(Number(value)) : String(value ?? "");
}

class Draft {
  typedName = null;
  files = [];
  samples = null;
  labels = [];
  /** The options that the user has changed. */
  edits = {};
  /** What the server finds wrong, by field. */
  refusals = {};
  /** What is wrong and belongs to no field. */
  fault = null;
  /** Resolves once every file that has been added is in the draft. */
  reading = Promise.resolve();
  isReading = false;
  wasSubmitted = false;
  sending = null;
  #checks = 0;

  constructor(target) {
    this.target = target;
  }

  change(fields) {
    Object.assign(this, fields);
    state.redraw();
  }

  get name() {
    if (this.target) return this.target;
    const first = this.files.find(isOnnx) ?? this.files[0];
    const offered = first?.folder ?? baseName(first?.path ?? "").replace(/\.[^.]*$/, "");
    return this.typedName?.trim() ?? offered.replace(/[^\w.-]+/g, "-").replace(/^[._-]+/, "").slice(0, 128);
  }

  /** The model that the upload would add to, if there is one. */
  get model() {
    return state.models.find((each) => each.name === this.name);
  }

  /** The version whose options the form starts from: the default or, while there is none, the newest that is ready. */
  get base() {
    const { versions = [], default: number } = this.model ?? {};
    return versions.find((each) => each.version === number) ?? versions.findLast((each) => each.state === "ready");
  }

  /** The options as text. Those that are left out take the server's defaults. */
  get options() {
    const carried = Object.entries(this.base?.options ?? {}).map(([name, value]) => [name, optionText(name, value)]);
    return { ...Object.fromEntries(carried), ...this.edits };
  }

  /** What is wrong, by field. `model` stands for the files. */
  get faults() {
    const faults = { ...this.refusals, ...filesFault(this), ...nameFault(this) };
    if (this.wasSubmitted && this.labels.some(({ output }) => !output)) faults.labels = "type the name of the output that each file labels";
    return faults;
  }

  /** Takes files, or a promise of them. An .npz is taken for the samples. A file replaces one of the same path. */
  addFiles(coming) {
    const add = async () => {
      this.change({ isReading: true });
      const added = await coming;
      if (!added.length) throw new Error("the folder holds no files, or only hidden ones");
      const isSamples = ({ path }) => /\.npz$/i.test(path);
      const models = added.filter((each) => !isSamples(each)).sort((a, b) => a.path.localeCompare(b.path));
      for (const each of models.filter(isOnnx)) each.outline = await readOutline(each.file);
      const kept = this.files.filter((old) => !models.some(({ path }) => path === old.path));
      this.change({ files: [...kept, ...models], samples: added.find(isSamples)?.file ?? this.samples, fault: null });
      this.checkQuietly();
    };
    this.reading = this.reading.then(add)
      .catch((error) => this.change({ fault: `nothing was added: ${error.message}` }))
      .then(() => this.change({ isReading: false }));
  }

  /** The upload, as `[field, text]` and `[field, File, path]`. */
  get parts() {
    return [
      ...Object.entries(this.options).filter(([, value]) => value.trim()),
      ...this.labels.map(({ output, file }) => [`labels.${output}`, file, file.name]),
      ...(this.samples ? [["samples", this.samples, this.samples.name]] : []),
      ...survey(this.files).sent.map(({ file, path }) => ["model", file, path]),
    ];
  }

  /** Asks the server what it would refuse, without sending any file, and for the tensors that callers use now. */
  async check() {
    const [turn, parts] = [++this.#checks, this.parts];
    const body = JSON.stringify({
      name: this.name,
      options: Object.fromEntries(parts.filter(([, value]) => typeof value === "string")),
      size_bytes: parts.reduce((total, [, value]) => total + (value.size ?? 0), 0),
    });
    const [response] = await Promise.all([
      call("POST", "admin/upload-check", { body, signal: AbortSignal.timeout(15_000) }),
      this.base && readSignature(this.base),
    ]);
    const { faults } = await response.json();
    if (!this.name) delete faults.name;
    if (turn === this.#checks) this.change({ refusals: faults });
    return faults;
  }

  /** While the form is being filled in. Sending checks again, and then reports a server that cannot be asked. */
  checkQuietly() {
    this.check().catch(() => {});
  }

  /** For a field that is being typed in, whose refusal no longer holds. */
  edit(field, fields) {
    const { [field]: _, ...refusals } = this.refusals;
    this.change({ ...fields, refusals, fault: null });
  }
}

function nameFault({ name, wasSubmitted }) {
  if (name ? NAME.test(name) : !wasSubmitted) return {};
  const stray = /[^\w.-]/u.exec(name)?.[0];
  let cause = "the name is too long";
  if (!name) cause = "the model needs a name";
  else if (stray) cause = `a name cannot hold ${stray.trim() ? `“${stray}”` : "a space"}`;
  else if (/^[._-]/.test(name)) cause = `a name cannot start with “${name[0]}”`;
  return { name: `${cause}; use up to 128 letters, digits, dots, dashes and underscores, starting with a letter or digit` };
}

function filesFault({ files, wasSubmitted }) {
  const { graph, missing, rivals } = survey(files);
  const listed = (paths) => paths.slice(0, 5).join(", ") + (paths.length > 5 ? ` and ${paths.length - 5} more` : "");
  if (!files.length && wasSubmitted) return { model: "choose the model's file first" };
  if (rivals.length > 1) return { model: `each of ${listed(rivals.map(({ path }) => path))} is a model; remove all but one` };
  if (!missing.length) return {};
  return { model: `add the weight ${missing.length > 1 ? "files" : "file"} ${listed(missing)}, which ${graph.path} needs` };
}
