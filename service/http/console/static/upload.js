// The upload form. Its build options are those that the server's OpenAPI document lists.

import { consequences } from "./consequences.js";
import { h } from "./dom.js";
import { TASK_OPTIONS, draftFor } from "./draft.js";
import { chosenFiles, survey } from "./files.js";
import { bytes, sentence } from "./format.js";
import { badge, button, cancelButton, card, heading, note, picker, progress } from "./parts.js";
import { cancelUpload, sendUpload } from "./send-upload.js";
import { route, state } from "./state.js";

const SHOWN_FIRST = ["max_batch_size", "precision", "workspace"];
/** `serve` has a card of its own. The form shows the serving version's options, so the server need not fill them in. */
const NOT_OFFERED = ["serve", "like_serving"];

export function uploadPage() {
  const draft = draftFor(route().name);
  const [faults, { sending }] = [{ ...draft.advice, ...draft.faults }, draft];
  const onsubmit = (event) => {
    event.preventDefault();
    sendUpload(draft);
  };
  return [
    heading(draft.target ? `New version of ${draft.target}` : "Upload a model",
      "It is built, checked against the original and warmed before it takes any request."),
    h("form.stack", { onsubmit, novalidate: true },
      h("fieldset.stack", { disabled: Boolean(sending) }, filesCard(draft, faults), buildCard(draft, faults), releaseCard(draft)),
      consequences(draft),
      draft.fault && note("bad", sentence(draft.fault)),
      h(".actions",
        sending && [
          progress(stage(sending), sending.share),
          cancelButton(sending.isCancelled ? "Stop waiting" : "Cancel", () => cancelUpload(draft)),
        ],
        h("button.button.primary", { "aria-disabled": String(Boolean(sending)) }, "Upload and build"))),
  ];
}

function stage({ isCancelled, isChecking, share }) {
  if (isCancelled) return "Cancelling";
  if (isChecking) return "Checking";
  return share < 1 ? "Uploading" : "Storing";
}

/** The attributes that tie a control to its help and its fault. */
const described = (field, faults) =>
  ({ "aria-describedby": `fault-${field} about-${field}`, "aria-invalid": field in faults && "true" });

const faultOf = (field, faults) =>
  field in faults && h("p.fault", { id: `fault-${field}`, role: "alert" }, sentence(faults[field]));

function filesCard(draft, faults) {
  const { hub } = survey(draft.files);
  const add = (files) => draft.addFiles(chosenFiles(files));
  return card("Files", draft.isReading && h("span.muted", "Reading…"),
    picker("label.dropzone", "Model files", { multiple: true, ...described("model", faults) }, add,
      h("strong", "Drop a model here, or choose its files"),
      h("span.muted", { id: "about-model" }, "An ONNX file and any weight files beside it, or a Hugging Face model's folder")),
    faultOf("model", faults),
    hub?.isInexact && note("warn", `By its name, ${hub.main} is quantized or optimized, so its answers may differ from the model's own.`),
    fileList(draft, faults),
    faultOf("labels", faults),
    h(".actions",
      picker("label.button", "Choose a folder", { webkitdirectory: true }, add, "Choose a folder"),
      picker("label.button", "Add samples", { accept: ".npz" }, ([samples]) => draft.change({ samples }), "Add samples"),
      picker("label.button", "Add labels", {}, ([file]) => draft.change({ labels: [...draft.labels, { file, output: "" }] }), "Add labels"),
      h("span.muted", "Samples are an .npz of real inputs, to verify and calibrate with. Labels name an output's classes, one a line.")));
}

function fileList(draft, faults) {
  const sent = new Set(survey(draft.files).sent);
  const without = (list, item) => list.filter((other) => other !== item);
  const row = (kind, path, file, remove, extra) =>
    h("li", h("span.muted", kind), h("code.wraps", path), extra, h("span.muted", bytes(file.size)),
      button("Remove", remove, { class: "small", "aria-label": `Remove ${path}` }));
  return h("ul.files",
    draft.files.toSorted((a, b) => sent.has(b) - sent.has(a)).map((each) => row("Model", each.path, each.file, () => draft.edit("model", { files: without(draft.files, each) }),
      !sent.has(each) && badge("quiet", "Unused, so not sent"))),
    draft.samples && row("Samples", draft.samples.name, draft.samples, () => draft.edit("model", { samples: null })),
    draft.labels.map((labels) => row("Labels", labels.file.name, labels.file, () => draft.change({ labels: without(draft.labels, labels) }),
      h("input", {
        value: labels.output, placeholder: "Output name", "aria-label": `Output that ${labels.file.name} labels`,
        ...(labels.output ? {} : described("labels", faults)),
        oninput: ({ target }) => {
          labels.output = target.value;
          state.redraw();
        },
      }))));
}

function buildCard(draft, faults) {
  const { base, options } = draft;
  const offered = state.uploadFields?.filter(([name]) => !NOT_OFFERED.includes(name)) ?? [];
  const isFirst = ([name]) => SHOWN_FIRST.includes(name) || (draft.mayHaveTask && TASK_OPTIONS.includes(name));
  const more = offered.filter((each) => !isFirst(each));
  const field = ([name, schema]) => optionField(draft, name, schema, options[name] ?? draft.defaultOf(name), faults);
  const set = more.filter(([name]) => options[name]?.trim() && options[name] !== draft.defaultOf(name));
  return card("Build", base && h("span.muted", `Starts from the options of version ${base.version}`),
    h(".fields", nameField(draft, faults), offered.filter(isFirst).map(field)),
    state.uploadFields
      ? h("details",
        h("summary", "More options", set.length > 0 && h("span.muted", ` · set: ${set.map(([name]) => name).join(", ")}`)),
        h(".fields", more.map(field)))
      : note("warn", "The build options have not been read from the server yet. They will appear here as soon as it answers."));
}

function releaseCard(draft) {
  const choice = (serve, title, about) =>
    h("label.choice",
      h("input", {
        type: "radio", name: "serve", checked: (draft.options.serve ?? "true") === serve,
        onchange: () => draft.edit("serve", { edits: { ...draft.edits, serve } }),
      }),
      h("span", h("strong", title), " ", h("small.muted", about)));
  return card("Once it is ready", null, h(".fields", { role: "radiogroup", "aria-label": "Once it is ready" },
    choice("true", "Serve it", "It becomes the default, unless a version is pinned."),
    choice("false", "Stage it", "It answers only by its number, until you promote it or try it as a canary.")));
}

const nameField = (draft, faults) =>
  h(".field", h("label", { for: "model-name" }, h("code", "name")),
    h("input", {
      id: "model-name", "aria-label": "Model name", value: draft.typedName ?? draft.name, readonly: Boolean(draft.target),
      spellcheck: "false", autocapitalize: "none", ...described("name", faults),
      oninput: ({ target }) => draft.edit("name", { typedName: target.value }),
      onchange: () => draft.checkQuietly(),
    }),
    faultOf("name", faults),
    draft.model && !draft.target && !faults.name
      ? h("small.taken", { id: "about-name" }, "A model has this name, so the upload becomes its next version.")
      : h("small.muted", { id: "about-name" }, "Letters, digits, dots, dashes and underscores."));

function optionField(draft, name, schema, value, faults) {
  const props = {
    id: `option-${name}`, value, spellcheck: "false", autocapitalize: "none", ...described(name, faults),
    oninput: ({ target }) => draft.edit(name, { edits: { ...draft.edits, [name]: target.value } }),
    onchange: () => draft.checkQuietly(),
  };
  let control = h("input", props);
  if (schema.items) control = h("textarea", { ...props, rows: Math.min(value.split("\n").length, 6), placeholder: "One a line" });
  if (schema.examples) {
    const usual = draft.defaultOf(name);
    control = h("select", { ...props, value: value || usual },
      !usual && h("option", { value: "" }, "From the model's files"), schema.examples.map((each) => h("option", each)));
  }
  return h(".field", { key: name },
    h("label", { for: props.id }, h("code", name)), control, faultOf(name, faults),
    h("small.muted", { id: `about-${name}` },
      schema.description.split("`").map((text, index) => (index % 2 ? h("code", text) : text))));
}
