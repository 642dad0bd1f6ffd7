// One model: its traffic, its versions, and the tabs of the version that is chosen.

import { deleteModel, deleteVersion, download, load } from "./actions.js";
import { modelPath } from "./api.js";
import { canaryCard } from "./canary.js";
import { charts } from "./chart.js";
import { details, verification } from "./details.js";
import { h } from "./dom.js";
import { NONE, ago, bytes, sentence } from "./format.js";
import { awaitsPromotion, badge, button, card, heading, note, progress, runsIn, standing, table, troubles, verdict, warningCount } from "./parts.js";
import { playground } from "./playground.js";
import { promote, rollBack, setCanary, unpin } from "./releases.js";
import { LOG_BYTES, isBuilding, isRetrying, link, route, selection, state } from "./state.js";
import { changesForCallers, failure, missingVersion, retry } from "./version-notes.js";

const TABS = new Map([["details", ["Details", details]], ["try", ["Try it", playground]], ["log", ["Build log", buildLog]]]);

export function modelPage() {
  const { model, version, tab } = selection();
  if (!model) return absent(route().name);
  return [
    heading([model.name, " ", badge(...standing(model)), " ", troubles(model)], summary(model),
      model.pinned && button("Unpin", () => unpin(model)),
      (model.unloaded || model.read_only) && button(model.unloaded ? "Load" : "Reload", () => load(model)),
      !model.read_only && [
        button("Delete model", () => deleteModel(model), { class: "danger" }),
        h("a.button.primary", { href: link("upload", model.name) }, "New version"),
      ]),
    model.error && note("bad", sentence(model.error)),
    model.versions.filter(isRetrying).map(retry),
    !version && missingVersion(model, route().version),
    version?.state === "failed" && failure(model, version),
    version && changesForCallers(version),
    version?.fault && note("bad", h("strong", `Version ${version.version} cannot serve.`), ` ${sentence(version.fault)}`),
    model.versions.some((each) => each.state === "ready") && charts(model.name),
    canaryCard(model),
    card("Versions", null, table(["Version", "State", "Precision", ">Size", "Verification", "Added", ">Actions"],
      model.versions.toReversed().map((each) => versionRow(model, each, each === version)), { stacks: true })),
    version && versionTabs(model, version, tab),
  ];
}

function versionTabs(model, version, tab) {
  const tabs = [...TABS].filter(([name]) => name === "log" || version.state === "ready");
  return [
    h("nav.tabs", { "aria-label": `Version ${version.version}` },
      h("h2", `Version ${version.version}`),
      tabs.map(([name, [title]]) =>
        h("a", { key: name, href: link("models", model.name, version.version, name), "aria-current": name === tab && "page" }, title))),
    h(".stack", { key: `${version.version} ${tab}` }, (TABS.get(tab) ?? TABS.get("details"))[1](version)),
  ];
}

function absent(name) {
  const fault = state.faults.find((each) => each.name === name);
  if (!fault) return heading(name, ["There is no such model: it has been deleted, or was never made. ", h("a", { href: link() }, "See those that there are.")]);
  return [
    heading([name, " ", badge("bad", "Not served")], "A folder of the model repository", button("Load", () => load(fault))),
    note("bad", fault.reason),
  ];
}

function summary(model) {
  const serving = model.versions.find((version) => version.version === model.serving);
  const callable = model.callable_versions;
  const ready = model.versions.filter((version) => version.state === "ready").map((version) => version.version);
  const isRenumbered = !model.unloaded && !model.error && callable.join() !== ready.join();
  return [
    serving && `Version ${serving.version} runs in ${runsIn(serving)}`,
    model.unloaded && "It is stored, and refuses requests until it is loaded",
    model.read_only && "read-only, from the model repository",
    model.error && "its record is damaged, so any pin is unknown",
    !model.read_only && !model.error && whyItServes(model),
    serving && model.canary && !model.canary_error && `version ${model.canary.version} answers ${model.canary.percent}% as a canary`,
    isRenumbered && `requests can name ${callable.length ? `version ${callable.join(", ")}` : "no version by number"}`,
  ].filter(Boolean).join(" · ").replace(/^./, (letter) => letter.toUpperCase());
}

function whyItServes({ serving, default: number, pinned, unloaded, versions }) {
  if (number && number !== serving) {
    const { error } = versions.find((each) => each.version === number);
    return `the default is version ${number}, which ${error ? "did not load" : "is still loading"}`;
  }
  if (pinned) return `pinned to version ${pinned}, so later uploads do not serve`;
  const isNewerStaged = versions.some((each) => awaitsPromotion(each) && each.version > (number ?? 0));
  if (number) return `it is the newest ready version${isNewerStaged ? " that is not staged" : ""}`;
  return !unloaded && (isNewerStaged ? "no version serves until a staged one is promoted" : "no version is ready");
}

/** The state of a version that is not being built, as a tone and a word. */
function settled(model, version) {
  if (version.fault) return ["bad", "Cannot serve"];
  if (version.version === model.serving) return ["good", model.pinned === version.version ? "Serving, pinned" : "Serving"];
  if (version.state !== "ready") return ["bad", "Failed"];
  if (model.unloaded) return ["quiet", "Unloaded"];
  if (version.version === model.canary?.version) return model.canary_error ? ["bad", "Canary, not serving"] : ["busy", `Canary, ${model.canary.percent}%`];
  return ["quiet", version.staged ? "Staged" : "Ready"];
}

function versionRow(model, version, isChosen) {
  const { version: number, engine } = version;
  const isReady = version.state === "ready";
  const canRelease = isReady && number !== model.default && !model.read_only && !model.unloaded && !model.error;
  const action = (text, onclick, tone = "") =>
    button(text, onclick, { class: `small ${tone}`, "aria-label": `${text}: version ${number}` });
  const isOneEngine = engine?.segments.length === 1 && engine.segments[0].backend === "tensorrt";
  return {
    key: number,
    class: isChosen && "chosen",
    cells: [
      h("a.strong", { href: link("models", model.name, number), "aria-current": isChosen && "true" }, `v${number}`),
      [isRetrying(version) ? badge("bad", "Retrying")
        : isBuilding(version) ? progress(version.stage ?? version.state, version.progress) : badge(...settled(model, version)),
      " ", warningCount(version)],
      (version.kind === "engine" && (engine?.precision ?? version.options.precision)?.toUpperCase()) || NONE,
      bytes(engine?.size_bytes),
      verdict(version.verification) ?? NONE,
      h("time", { datetime: version.created, title: version.created }, ago(version.created)),
      h(".actions",
        canRelease && [
          model.default && number !== model.canary?.version && action("Canary", () => setCanary(model, version)),
          number < model.default && !version.staged
            ? action("Roll back", () => rollBack(model, version))
            : action("Promote", () => promote(model, version)),
        ],
        isReady && isOneEngine && action("Download engine", () => download(version)),
        !model.read_only && action(isBuilding(version) ? "Cancel" : "Delete", () => deleteVersion(model, version), "danger")),
    ],
  };
}

function buildLog(version) {
  const text = state.log?.of === `admin/${modelPath(version.name, version.version)}` ? state.log.text : "";
  const lines = text.split("\n").filter(Boolean).map((line) => {
    const [, time, level, rest] = /^\S+T(\S+)Z (\S+)(.*)$/s.exec(line) ?? [null, null, null, line];
    return h("span", { class: { ERROR: "bad", WARNING: "warn" }[level] }, time && h("span.muted", `${time} `), level, rest, "\n");
  });
  return [
    version.state === "failed" && version.verification && verification(version.verification),
    card("Build log", h("span.muted", text.length > LOG_BYTES * 0.9 ? "Its end only · times in UTC" : "Times in UTC"),
      h("pre.code.log", { follows: true, tabindex: 0, role: "log", "aria-label": "Lines of the build log" },
        lines.length ? lines : "Nothing has been logged.")),
  ];
}
