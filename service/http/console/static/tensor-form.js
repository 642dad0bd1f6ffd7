// Try it, for tensors: a request that starts from the version's example, its answer, and the request as code.

import { modelPath } from "./api.js";
import { codeCard } from "./code-card.js";
import { ranges, shape } from "./details.js";
import { h } from "./dom.js";
import { bytes, count, sentence } from "./format.js";
import { button, card, note } from "./parts.js";
import { tensorSnippets } from "./snippets.js";
import { identity, state } from "./state.js";
import { readAnswer, readInput, requestBody, shapeOfValues } from "./tensors.js";
import { Trial } from "./trial.js";

const VALUES_SHOWN = 48;
const LONGEST_EDITED = 20_000;
const drafts = new Map();

/** `target` says how the version is called, as playground.js makes it. */
export function tensorForm(version, { inputs }, target) {
  const draft = drafts.get(identity(version)) ?? startDraft(version, inputs);
  const path = (number) => `v2/${modelPath(target.name, number)}/infer`;
  const typed = draft.typed.flatMap((each) => [each.shape, each.values]);
  const send = () => draft.trial.send({ path: path(target.number), body: requestBody(draft.inputs), typed, read: outputs });
  return [
    h(".pair", requestCard(draft, target, send), draft.trial.answerCard(typed, target)),
    target.canSend && draft.inputs && codeCard(path(target.numberInCode), tensorSnippets(draft.inputs), draft.code),
  ];
}

function startDraft(version, specs) {
  const typed = specs.map(({ example: { shape, data } }) => ({
    shape: shape.join(", "),
    values: (new Set(data).size === 1 ? data.slice(0, 1) : data).map((value) => JSON.stringify(value)).join(", "),
  }));
  const draft = { specs, typed, trial: new Trial() };
  drafts.set(identity(version), draft);
  return parse(draft);
}

/** Done on each edit and not on each redraw, since pasted values may run to megabytes. */
function parse(draft) {
  try {
    const inputs = draft.specs.flatMap((spec, index) =>
      (spec.optional && !draft.typed[index].values.trim() ? [] : readInput(spec, draft.typed[index])));
    return Object.assign(draft, { inputs, fault: null, code: {} });
  } catch (error) {
    return Object.assign(draft, { inputs: null, fault: error.message });
  }
}

function editor(draft, spec, typed) {
  const edit = (fields) => {
    const nested = fields.values && shapeOfValues(spec, fields.values);
    Object.assign(typed, fields, nested && { shape: nested.join(", ") });
    parse(draft);
    state.redraw();
  };
  const props = (field, title) => ({
    "aria-label": `${title} of ${spec.name}`,
    value: typed[field],
    spellcheck: "false",
    autocapitalize: "none",
    oninput: ({ target }) => edit({ [field]: target.value }),
  });
  // A browser takes a second for each key in a text box that holds an image.
  const onpaste = (event) => {
    const values = event.clipboardData.getData("text");
    if (values.length <= LONGEST_EDITED) return;
    event.preventDefault();
    edit({ values, isPasted: true });
  };
  return h(".tensor",
    h("p", h("code.strong.wraps", spec.name), h("span.muted", spec.datatype, " ", ranges(spec.dims),
      spec.optional && " · optional: clear its values to leave it out")),
    h("label.field", h("span", "Shape"), h("input", props("shape", "Shape"))),
    h(".field", h("span", "Values"), typed.isPasted
      ? button(`Clear the ${bytes(typed.values.length)} pasted`, () => edit({ values: "", isPasted: false }))
      : h("textarea", { ...props("values", "Values"), rows: Math.min(typed.values.split("\n").length, 6), onpaste })));
}

function requestCard(draft, target, send) {
  const canSend = target.canSend && !draft.fault;
  const onsubmit = (event) => {
    event.preventDefault();
    if (canSend) send();
  };
  return card("Request", h("span.muted", "Values repeat to fill the shape"), h("form.stack", { onsubmit },
    draft.specs.map((spec, index) => editor(draft, spec, draft.typed[index])),
    draft.fault && note("warn", sentence(draft.fault)),
    h(".actions", target.hint && h("span.muted", target.hint), draft.trial.buttons(canSend))));
}

const outputs = (text) =>
  readAnswer(text, VALUES_SHOWN).outputs.map((output) => {
    const more = output.shape.reduce((product, size) => product * size, 1) - output.data.length;
    return h(".tensor",
      h("p", h("code.strong.wraps", output.name), h("span.muted", output.datatype, " ", shape(output.shape))),
      h("pre.code.values", { tabindex: 0 }, output.data.map((value) => shown(value, output.datatype)).join(", "),
        more > 0 && h("span.muted", ` and ${count(more, "more value")}`)));
  });

/** The server writes an FP32 with the digits of a double. This is the shortest that means the same. */
function shown(value, datatype) {
  if (datatype !== "FP32" || value.length < 12) return value.length > 1000 ? `${value.slice(0, 1000)}…` : value;
  return [6, 7, 8, 9].map((digits) => Number(Number(value).toPrecision(digits))).find((short) => Math.fround(short) === Math.fround(value));
}
