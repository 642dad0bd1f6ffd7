// What an upload would change for the callers of a model, as far as that is known before the build.

import { h } from "./dom.js";
import { optionText } from "./draft.js";
import { survey } from "./files.js";
import { sentence } from "./format.js";
import { warnings } from "./parts.js";
import { identity, state } from "./state.js";

/** For a draft that would add to a model which has a ready version. */
export function consequences(draft) {
  const { model, base } = draft;
  if (!base || model.read_only) return null;
  const lead = h("strong", `${model.name} exists, and this upload becomes its next version.`);
  return warnings([lead, " ", traffic(draft), !draft.target && " For a separate model, change the name."],
    [...changedTask(draft), ...changedTensors(draft), ...changedOptions(draft), ...missingSamples(draft)].map(sentence));
}

function traffic({ model, base, options }) {
  if (options.serve === "false") return "It will be staged, and no traffic will switch to it.";
  if (!model.default) return "It will take all the model's traffic as soon as it is ready.";
  if (model.pinned) return `Version ${model.pinned} is pinned, and goes on serving.`;
  return `All traffic will switch to it from version ${base.version} as soon as it is ready.`;
}

function changedTask({ base, mayHaveTask, options }) {
  const task = base.engine?.task;
  if (!task) return [];
  if (mayHaveTask && options.task !== "none") return task.kind === "embed" ? ["if its files differ, embeddings that callers have stored may no longer compare"] : [];
  const fix = mayHaveTask ? "" : "; give the model's whole folder to keep them";
  return [`it will take tensors alone, so requests of ${task.takes === "text" ? "text" : "pictures"} will fail${fix}`];
}

/** A task's build adds tensors to the graph's own, so only the server can compare those. */
function changedTensors({ files, base, mayHaveTask }) {
  if (mayHaveTask) return [];
  const [outline, signature] = [survey(files).graph?.outline, state.signatures.get(identity(base))];
  if (!outline || !signature || signature.error) return [];
  const [inputs, outputs] = [signature.inputs, signature.outputs].map((tensors) => tensors.map(({ name }) => name));
  const absent = (names, others) => names.filter((name) => !others.includes(name)).map((name) => JSON.stringify(name));
  return [
    ...absent(inputs, outline.inputs).map((name) => `the input ${name} is gone, so requests that send it will fail`),
    ...absent(outline.inputs, inputs).map((name) => `the input ${name} is new, so requests without it will fail`),
    ...absent(outputs, outline.outputs).map((name) => `the output ${name} is gone`),
  ];
}

function changedOptions(draft) {
  const { base, edits, refusals } = draft;
  return Object.entries(edits).flatMap(([name, typed]) => {
    const shown = (text) => (text.trim() || draft.defaultOf(name) || "its default").replaceAll("\n", ", ");
    const [before, after] = [shown(optionText(name, base.options[name])), shown(typed)];
    return before === after || name in refusals || name === "serve" ? [] : `the option ${name} changes from ${before} to ${after}`;
  });
}

/** A task's report does not tell built-in samples from the user's own. */
function missingSamples({ base, samples }) {
  if (base.verification?.samples !== "real" || samples) return [];
  return [base.engine.task ? `any samples that you gave version ${base.version} are not carried over` : `version ${base.version} had samples, which are not carried over`];
}
