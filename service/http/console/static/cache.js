// The engine cache.

import { deleteEngine } from "./actions.js";
import { h } from "./dom.js";
import { NONE, ago, bytes, count } from "./format.js";
import { badge, button, card, heading, meter, table } from "./parts.js";
import { link, state } from "./state.js";

export function cacheGauge() {
  if (!state.cache) return h("p.muted", "Reading…");
  const { engines, disk_bytes: used, capacity_bytes: capacity } = state.cache;
  const busy = engines.filter((engine) => engine.in_use);
  const held = busy.reduce((total, engine) => total + engine.disk_bytes, 0);
  return h(".gauge",
    h("p", h("strong", bytes(used)), ` of ${bytes(capacity)}`),
    meter(`${bytes(used)} of ${bytes(capacity)}`, [held / capacity, "good"], [(used - held) / capacity, "quiet"]),
    h("p.muted", `${count(engines.length, "engine")}, of which ${busy.length} in use.`));
}

export function cachePage() {
  const engines = state.cache?.engines.toSorted((a, b) => b.in_use - a.in_use) ?? [];
  return [
    heading("Engine cache", "When it is full, the idle engine that was loaded longest ago goes first."),
    card("Disk", null, cacheGauge()),
    engines.length > 0 && card("Engines", null, table(
      ["Model", "Last request", "Precision", ">Batch", ">On disk", "Built with", "Key", ">Actions"], engines.map(row), { stacks: true }),
    h("p.muted", "Requests are those that this server has answered since it started.")),
  ];
}

function users({ damaged, versions, model: file }) {
  if (damaged) return badge("bad", "Damaged");
  if (!versions.length) return [h("span.muted", "No version; built from "), h("span.wraps", file)];
  return versions.map(({ name, version }) => h("", h("a.strong.wraps", { href: link("models", name, version) }, `${name} v${version}`)));
}

const row = (engine) => ({
  key: engine.key,
  cells: [
    users(engine),
    engine.last_request ? h("time", { datetime: engine.last_request, title: engine.last_request }, ago(engine.last_request)) : "None",
    engine.precision?.toUpperCase() ?? NONE,
    engine.max_batch_size ?? NONE,
    bytes(engine.disk_bytes),
    engine.damaged ? NONE : h("span.wraps", `${engine.builder}, ${engine.target}`),
    h("code", { title: engine.key }, engine.key.slice(0, 8)),
    engine.in_use ? badge("good", "In use") : button("Delete", () => deleteEngine(engine),
      { class: "small danger", "aria-label": `Delete engine ${engine.key.slice(0, 8)}` }),
  ],
});
