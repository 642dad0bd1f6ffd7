// What has happened to a version that is not simply ready, and what to do next.

import { h } from "./dom.js";
import { sentence } from "./format.js";
import { button, note, warnings } from "./parts.js";
import { correctUpload } from "./send-upload.js";
import { isBuilding, link } from "./state.js";

export function missingVersion(model, number) {
  const wasMade = /^\d+$/.test(number) && Number(number) > 0 && Number(number) < model.versions.at(-1).version;
  const other = model.serving ?? model.versions.at(-1).version;
  return note("bad", h("strong", `${model.name} has no version ${number}.`),
    wasMade && !model.read_only ? " It has been deleted. " : " It has been deleted, or was never made. ",
    h("a", { href: link("models", model.name, other) }, `Open version ${other}${model.serving ? ", which serves" : ""}.`));
}

export function failure(model, version) {
  const step = version.verification?.passed === false ? "failed verification" : "failed to build";
  return h(".note.bad.stack", { role: "alert" },
    h("p", h("strong", `Version ${version.version} ${step}, and takes no requests.`), ` ${sentence(version.error)}`),
    h(".actions",
      h("span.muted", model.serving ? `Version ${model.serving} goes on serving.` : "No version serves.",
        model.read_only && " Correct the model's folder, then press Reload."),
      !model.read_only && button("Correct and upload again", () => correctUpload(version))));
}

export const retry = ({ version, state: stored, error, failed_tries: tries }) =>
  note("bad", h("strong", `Version ${version} did not ${stored === "ready" ? "load" : "build"}, and will be tried again.`),
    ` ${sentence(error)} Failed tries: ${tries}.`);

/** For a choice that leaves version `number` as the default with no pin. */
export function replacedByBuild({ versions }, number) {
  const next = versions.findLast((each) => each.version > number && isBuilding(each) && !each.staged);
  return next && note("warn", h("strong", `Version ${next.version} is being built,`), " and will take all the traffic as soon as it is ready.");
}

export const changesForCallers = (version) =>
  version.warnings?.length > 0 &&
    warnings(h("strong", `Version ${version.version} changes things for the callers of version ${version.compared_with}.`), version.warnings.map(sentence));
