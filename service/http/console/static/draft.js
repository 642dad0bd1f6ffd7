// What has been put into an upload form. Each model's New version has a draft of its own, as has Upload.

import { call } from "./api.js";
import { baseName, isOnnx, survey } from "./files.js";
import { exactBytes } from "./format.js";
import { readOutline } from "./onnx.js";
import { readSignature, state } from "./state.js";

const NAME = /^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$/;
const SIZES = ["workspace"];
export const TASK_OPTIONS = ["task", "pooling", "normalize", "max_tokens"];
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
  /** Why the last build failed, at the field that its error names. It does not stop an upload. */
  advice = {};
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
    const { hub } = survey(this.files);
    const first = this.files.find(({ path }) => path === hub?.main) ?? this.files.find(isOnnx) ?? this.files[0];
    const offered = first?.folder ?? (hub?.root.split("/").at(-2) || baseName(first?.path ?? "").replace(/\.[^.]*$|\.safetensors\..*/, ""));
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

  /** Whether the files are a Hugging Face model's. Until there are any, whether the base's were. */
  get mayHaveTask() {
    return Boolean(this.files.length ? survey(this.files).hub : this.base?.engine?.task);
  }

  /** The options as text. Those that are left out take the server's defaults. A task's are carried only to a task. */
  get options() {
    const isForTensors = this.files.length > 0 && !this.mayHaveTask;
    const carried = Object.entries(this.base?.options ?? {})
      .filter(([name]) => !(isForTensors && TASK_OPTIONS.includes(name)))
      .map(([name, value]) => [name, optionText(name, value)]);
    return { ...Object.fromEntries(carried), ...this.edits };
  }

  /** What the server takes for an option that is left out, as text. Empty where the build decides. */
  defaultOf(name) {
    if (name === "precision" && this.mayHaveTask && this.options.task !== "none") return "auto";
    return optionText(name, new Map(state.uploadFields).get(name)?.default);
  }

  /** What is wrong, by field. `model` stands for the files. */
  get faults() {
    const faults = { ...this.refusals, ...filesFault(this), ...nameFault(this), ...taskFaults(this) };
    if (this.wasSubmitted && this.labels.some(({ output }) => !output)) faults.labels = "type the name of the output that each file labels";
    return faults;
  }

  /**
   * Takes files, or a promise of them. An .npz is taken for the samples. A file replaces one of the same path, and a
   * Hugging Face model's folder replaces every file, since two models must not mix.
   */
  addFiles(coming) {
    const add = async () => {
      this.change({ isReading: true });
      const added = await coming;
      if (!added.length) throw new Error("the folder holds no files, or only hidden ones");
      const { hub } = survey(added);
      const isRepository = Boolean(hub?.main && added[0].folder);
      const isSamples = ({ path }) => (isRepository ? /^samples\.npz$/i : /\.npz$/i).test(path);
      const models = added.filter((each) => !isSamples(each)).sort((a, b) => a.path.localeCompare(b.path));
      for (const each of models.filter(isOnnx)) each.outline = await readOutline(each.file);
      const kept = this.files.filter((old) => !isRepository && !models.some(({ path }) => path === old.path));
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
    this.change({ ...fields, refusals, advice: {}, fault: null });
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

function taskFaults({ files, mayHaveTask, options }) {
  const given = TASK_OPTIONS.filter((name) => !["", "none"].includes(options[name]?.trim() ?? ""));
  const fault = "this is for a text or image task; add the model's folder, with its config.json and its tokenizer or preprocessor_config.json, or clear this";
  return Object.fromEntries(files.length && !mayHaveTask ? given.map((name) => [name, fault]) : []);
}

function filesFault({ files, wasSubmitted }) {
  const { hub, graph, missing, rivals } = survey(files);
  const listed = (paths) => paths.slice(0, 5).join(", ") + (paths.length > 5 ? ` and ${paths.length - 5} more` : "");
  if (!files.length && wasSubmitted) return { model: "choose the model's file first" };
  if (rivals.length > 1) return { model: `each of ${listed(rivals)} is a model; remove all but one` };
  if (hub && !hub.main) {
    return {
      model: hub.pickle
        ? `the only weights are in ${hub.pickle}, a pickle, which could run code and is never loaded; save the model again with save_pretrained, which writes safetensors, or export it to ONNX`
        : "add the model's ONNX file, or its model.safetensors",
    };
  }
  if (!missing.length) return {};
  return { model: `add the weight ${missing.length > 1 ? "files" : "file"} ${listed(missing)}, which ${graph.path} needs` };
}
