// Every model, the traffic and the memory, at a glance.

import { cacheGauge } from "./cache.js";
import { charts, sparkline } from "./chart.js";
import { h } from "./dom.js";
import { NONE, bytes, count, duration, number } from "./format.js";
import { badge, card, heading, meter, runsIn, standing, table, troubles, warningCount } from "./parts.js";
import { isBuilding, isRetrying, link, state } from "./state.js";

export function overviewPage() {
  const { models, faults, server } = state;
  const serving = models.filter((model) => standing(model)[0] === "good").length;
  return [
    heading("Overview", `${serving} of ${count(models.length + faults.length, "model")} serving · built with ${server.builder}`,
      h("a.button.primary", { href: link("upload") }, "Upload a model")),
    charts(),
    card("Models", null, models.length + faults.length
      ? table(["Name", "State", "Version", "Runs on", "Last minute", ">Requests/s", ">p95"],
        [...models.map(modelRow), ...faults.map(faultRow)])
      : h("p.empty", h("strong", "No models yet."), " Drop an ONNX file, or its folder, anywhere on this page.")),
    h(".pair", gpuCard(server), card("Engine cache", h("a", { href: link("cache") }, "Manage"), cacheGauge())),
  ];
}

const named = (name) => h("a.strong", { href: link("models", name) }, name);

function modelRow(model) {
  const points = state.traffic.series(model.name);
  const serving = model.versions.find((version) => version.version === model.serving);
  const newest = model.versions.at(-1);
  return {
    key: model.name,
    cells: [
      [named(model.name), model.read_only && h("small.muted", " from the repository")],
      [badge(...standing(model)), " ", troubles(model),
        isBuilding(newest) && !isRetrying(newest) && badge("busy", `v${newest.version} · ${Math.floor(newest.progress * 100)}%`),
        serving && newest.state === "failed" && badge("bad", `v${newest.version} failed`),
        " ", warningCount(newest)],
      serving ? [`v${serving.version}`, model.pinned && ", pinned", model.canary && ` · canary v${model.canary.version}, ${model.canary.percent}%`] : NONE,
      serving ? runsIn(serving) : NONE,
      sparkline(points),
      number(points.at(-1)?.requests),
      duration(points.at(-1)?.p95),
    ],
  };
}

const faultRow = ({ name }) =>
  ({ key: name, cells: [named(name), badge("bad", "Not served"), NONE, NONE, null, NONE, NONE] });

function gpuCard({ runs_on, gpus, versions, gpu_budget_bytes: budget }) {
  if (runs_on === "onnxruntime") {
    return card("GPU memory", badge("warn", "No GPU"), h(".gauge",
      h("p", h("strong", "None in use")), meter("No GPU memory is in use"),
      h("p.muted", "Every figure here is the CPU's. ", h("code", "trtserve doctor"), " says what this host lacks.")));
  }
  const held = versions.reduce((total, version) => total + version.gpu_bytes, 0);
  return card("GPU memory", null, gpus.map((gpu) => {
    const { memory_used_bytes: used, memory_total_bytes: total } = gpu;
    return h(".gauge", { key: gpu.uuid },
      h("p", h("strong", bytes(used)), ` of ${bytes(total)} · GPU ${gpu.index}, ${gpu.name}`,
        gpu.utilization !== null && ` · ${Math.round(gpu.utilization * 100)}% busy`),
      meter(`${bytes(used)} of ${bytes(total)}`, [held / total, "good"], [(used - held) / total, "quiet"]),
      h("p.muted", `Models hold ${bytes(held)} of a budget of ${bytes(Math.min(budget, total))}.`));
  }));
}
