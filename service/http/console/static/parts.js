// The pieces that every page is made of.

import { h } from "./dom.js";
import { count, runtime } from "./format.js";
import { isBuilding, isRetrying, state } from "./state.js";

export const heading = (title, subtitle, ...actions) =>
  h("header.heading", h("", h("h1", { tabindex: -1 }, title), h("p.muted", subtitle)), h(".actions", actions));

export const card = (title, aside, ...body) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), aside), body);

export const badge = (tone, text) => h("span.badge", { class: tone }, text);
export const note = (tone, ...text) => h("p.note", { class: tone, role: tone === "bad" && "alert" }, text);
export const warnings = (lead, sentences) =>
  h(".note.warn", { role: "note" }, h("p", lead), sentences.length > 0 && h("ul", sentences.map((text) => h("li", text))));
export const button = (text, onclick, props = {}) => h("button.button", { type: "button", onclick, ...props }, text);

/** Buttons of which one is pressed. */
export const segments = (names, chosen, choose) =>
  h(".segments", names.map((name) => button(name, () => {
    choose(name);
    state.redraw();
  }, { class: "small", "aria-pressed": String(name === chosen) })));

/** A file input that looks like its content. */
export function picker(selector, label, props, take, ...content) {
  const onchange = ({ target }) => {
    if (target.files.length) take([...target.files]);
    target.value = "";
  };
  return h(selector, h("input.unseen", { type: "file", "aria-label": label, onchange, ...props }), content);
}

/** For a form's work under way. The button goes with that work, so it hands the focus to the form's main one. */
export const cancelButton = (text, cancel) =>
  button(text, ({ currentTarget }) => {
    currentTarget.form.querySelector(".primary").focus();
    cancel();
  });

export const facts = (pairs) =>
  h("dl.facts", pairs.filter(Boolean).map(([name, value]) => h("", { key: name }, h("dt", name), h("dd", value))));

/**
 * A title that starts with `>` is a column of numbers. Each row is `{key, cells}` and any attributes.
 * On a phone, each row of a table that `stacks` is a block of labelled cells.
 */
export function table(titles, rows, { stacks = false } = {}) {
  const labels = titles.map((title) => title.replace(">", ""));
  const align = (index) => ({ class: titles[index].startsWith(">") && "right" });
  const cell = (content, index) => h("td", { ...align(index), "data-label": labels[index] }, content);
  return h(".scrolls", h("table", { class: stacks && "stacks" },
    h("thead", h("tr", labels.map((label, index) => h("th", { scope: "col", ...align(index) }, label)))),
    h("tbody", rows.map(({ cells, ...props }) => h("tr", props, cells.map(cell))))));
}

/** Shares of a whole, side by side: `[share, tone]` for each. */
export const meter = (label, ...shares) =>
  h(".meter", { role: "img", "aria-label": label },
    shares.map(([share, tone]) => share > 0 && h("span", { class: tone, "--share": Math.min(share, 1) })));

export const progress = (label, share) =>
  h(".progress", h("progress", { max: 1, value: share, "aria-label": label }),
    h("span.muted", `${label} · ${Math.floor(share * 100)}%`));

export const awaitsPromotion = (version) => version.staged && version.state === "ready";

/** A model's state, as a tone and a word. */
export function standing(model) {
  if (model.versions.some((each) => each.version === model.serving && each.fault)) return ["bad", "Cannot serve"];
  if (model.serving) return ["good", "Serving"];
  if (model.error) return ["bad", "Damaged"];
  if (model.unloaded) return ["quiet", "Unloaded"];
  if (model.versions.some(isRetrying)) return ["bad", "Retrying"];
  if (model.versions.some(isBuilding)) return ["busy", "Building"];
  if (!model.default && model.versions.some(awaitsPromotion)) return ["quiet", "Staged"];
  return model.versions.at(-1).state === "failed" ? ["bad", "Failed"] : ["busy", "Loading"];
}

/** What is wrong with a model that serves all the same. */
export const troubles = (model) => model.serving && [
  model.error && badge("bad", "Damaged"),
  model.canary_error && badge("bad", "Canary not serving"),
  model.versions.filter(isRetrying).map((each) => badge("bad", `v${each.version} retrying`)),
];

export const warningCount = (version) => version?.warnings?.length > 0 && badge("warn", count(version.warnings.length, "warning"));

export function runsIn({ kind, steps, runs_on, engine }) {
  if (kind === "python") return "Python";
  if (kind === "ensemble") return `${count(steps.length, "step")} of other models`;
  const isSplit = runs_on !== "onnxruntime" && engine?.segments.some((segment) => segment.backend !== "tensorrt");
  return `${runtime(runs_on)}${isSplit ? ", with parts on the CPU" : ""}`;
}

export function verdict(verification) {
  if (!verification) return null;
  if (verification.passed === null) return badge("warn", "Not verified");
  if (!verification.passed) return badge("bad", "Differs");
  return badge("good", verification.engine_executed ? "Engine verified" : "Graph verified");
}
