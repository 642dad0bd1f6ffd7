// The tab Try it: whether a version can be called, and the form for calling it.

import { load } from "./actions.js";
import { withSignature } from "./details.js";
import { h } from "./dom.js";
import { notify } from "./feedback.js";
import { button, note, segments } from "./parts.js";
import { counted, identity, link, selection } from "./state.js";
import { addPictures, taskForm } from "./task-form.js";
import { tensorForm } from "./tensor-form.js";

const TENSORS = "Tensors";
/** The form that has been chosen for each version of a task. */
const chosen = new Map();
const taskShown = (version) => chosen.get(identity(version)) !== TENSORS && version.engine?.task;

/** While the open form takes pictures, a function that adds files to it. */
export function pictureTaker() {
  const { version, tab } = selection();
  return tab === "try" && taskShown(version)?.takes === "image" && ((files) => addPictures(version, files));
}

/** Opens the form for pictures with these in it, if the version that is open has one. */
export function tryPictures(files) {
  const { version } = selection();
  if (version?.state !== "ready" || version.engine?.task?.takes !== "image") {
    return notify("a picture is not a model; to try one, drop it on the page of a model that classifies or embeds images", "bad");
  }
  chosen.delete(identity(version));
  location.hash = link("models", version.name, version.version, "try");
  addPictures(version, files);
}

export function playground(version) {
  const { model } = selection();
  const isServing = model.serving === version.version;
  // A load of `file:N/` may have given the version another number than the one that requests name.
  const number = version.answers_for.includes(version.version) ? version.version : version.answers_for[0];
  const target = {
    name: version.name,
    number,
    // Code that names no version could be answered by a canary.
    numberInCode: isServing && !model.canary ? null : number,
    canSend: isServing || number !== undefined,
    hint: !isServing && number !== undefined && !counted(version)?.loaded && "This version does not serve, so a request loads it.",
  };
  const own = { text: "Text", image: "Pictures" }[version.engine?.task?.takes];
  return [
    !target.canSend && whyNotCallable(model),
    own && segments([own, TENSORS], taskShown(version) ? own : TENSORS, (name) => chosen.set(identity(version), name)),
    taskShown(version)
      ? h(".stack", { key: own }, taskForm(version, target))
      : withSignature(version, (signature) => tensorForm(version, signature, target)),
  ];
}

function whyNotCallable(model) {
  if (model.unloaded) {
    return note("warn", h("strong", `${model.name} is unloaded,`), " and refuses every request until it is loaded. ",
      button("Load the model", () => load(model), { class: "small" }));
  }
  return note("warn", h("strong", "No request can reach this version."),
    model.error ? " The model's record is damaged, as said above." : " Another version answers for its number.");
}
