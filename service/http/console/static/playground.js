// The tab Try it: whether a version can be called, and the form for calling it.

import { load } from "./actions.js";
import { withSignature } from "./details.js";
import { h } from "./dom.js";
import { button, note } from "./parts.js";
import { counted, selection } from "./state.js";
import { tensorForm } from "./tensor-form.js";

export function playground(version) {
  const { model } = selection();
  const isServing = model.serving === version.version;
  // A load of `file:N/` may have given the version another number than the one that requests name.
  const number = version.answers_for.includes(version.version) ? version.version : version.answers_for[0];
  const target = {
    name: version.name,
    number,
    isServing,
    canSend: isServing || number !== undefined,
    hint: !isServing && number !== undefined && !counted(version)?.loaded && "This version does not serve, so a request loads it.",
  };
  return [!target.canSend && whyNotCallable(model), withSignature(version, (signature) => tensorForm(version, signature, target))];
}

function whyNotCallable(model) {
  if (model.unloaded) {
    return note("warn", h("strong", `${model.name} is unloaded,`), " and refuses every request until it is loaded. ",
      button("Load the model", () => load(model), { class: "small" }));
  }
  return note("warn", h("strong", "No request can reach this version."),
    model.error ? " The model's record is damaged, as said above." : " Another version answers for its number.");
}
