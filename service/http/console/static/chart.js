// Live line charts. Pointing at one, or pressing the arrow keys on it, reads an earlier moment in all.

import { h } from "./dom.js";
import { count, duration, number } from "./format.js";
import { state } from "./state.js";
import { GAP_S } from "./traffic.js";

const SPANS_S = [30, 60, 120, 300];
const CHARTS = [
  { title: "Throughput", format: number, lines: { requests: "requests/s", failures: "failed/s" } },
  { title: "Latency", format: duration, lines: { p50: "median", p95: "p95" } },
  { title: "Batch size", format: number, lines: { batch: "rows, on average" } },
];

/** The plot that the reader points at, and how many seconds before its newest point. */
let looking = null;

/** No event says that the pointer has left a plot which has been taken from under it. */
export const stopLooking = () => (looking = null);

/** For one version, one model, or all. */
export function charts(name, version) {
  if (!looking?.plot.isConnected) stopLooking();
  const points = state.traffic.series(name, version);
  const servers = state.traffic.serverCount;
  return h("",
    h(".charts", CHARTS.map((each) => chart(each, points))),
    servers > 1 && h("p.muted.under", `Summed over the ${count(servers, "server")} that have answered this page.`));
}

export function sparkline(points) {
  const recent = points.filter((point) => point.at >= points.at(-1).at - 60);
  return h(".sparkline", drawing(recent, ["requests"], 60, ceiling(recent, ["requests"])));
}

function chart({ title, format, lines }, points) {
  const [fields, end] = [Object.keys(lines), points.at(-1)?.at];
  const span = SPANS_S.find((seconds) => !(end - points[0]?.at > seconds)) ?? SPANS_S.at(-1);
  const top = ceiling(points, fields);
  const back = looking?.seconds ?? null;
  const shown = points.findLast((point) => point.at <= end - (back ?? 0)) ?? points[0];
  const isEmpty = !points.some((point) => fields.some((field) => point[field]));
  const look = (plot, seconds) => {
    looking = plot && { plot, seconds: Math.min(Math.max(seconds, 0), span) };
    state.redraw();
  };
  const props = {
    tabindex: 0,
    role: "group",
    "aria-label": `${title} over time. The arrow keys read earlier values.`,
    onpointermove: ({ clientX, currentTarget }) => {
      const box = currentTarget.getBoundingClientRect();
      look(currentTarget, ((box.right - clientX) / box.width) * span);
    },
    onkeydown: ({ key, altKey, currentTarget }) => {
      if (key === "Escape") look(null);
      else if (key in STEPS && !altKey) look(currentTarget, (back ?? 0) + (STEPS[key] * span) / 30);
    },
    onpointerleave: () => look(null),
    onblur: () => queueMicrotask(() => look(null)),
  };
  const isPast = back !== null && shown;
  return h("section.card.chart", { "aria-label": title },
    h("header", h("h2", title), h("span.muted", isPast && `${Math.round(end - shown.at)} s ago`)),
    h(".readings", fields.map((field) =>
      h("p", { class: field }, h("strong", format(shown?.[field])), " ", h("span.key", lines[field])))),
    h(".plot", props,
      drawing(points, fields, span, top),
      isEmpty ? h("span.idle", state.trouble ? "No figures" : "No requests") : [h("span.top", format(top)), h("span.middle", format(top / 2))],
      isPast && h("span.cursor", { "--at": 1 - (end - shown.at) / span })),
    h(".axis", h("span", span < 120 ? `${span} s ago` : `${span / 60} min ago`), h("span", "now")));
}

const STEPS = { ArrowLeft: 1, ArrowRight: -1 };

/** A round number above every value. */
function ceiling(points, fields) {
  const most = 1.05 * Math.max(...points.flatMap((point) => fields.map((field) => point[field] ?? 0)), 0) || 1;
  const unit = 10 ** Math.floor(Math.log10(most));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= most * 0.999);
}

function drawing(points, fields, span, top) {
  const x = (point) => (100 - (100 * (points.at(-1).at - point.at)) / span).toFixed(2);
  const paths = (field) => {
    const stretches = runs(points, field);
    const line = (run) => run.map((point) => `${x(point)},${(100 - (100 * point[field]) / top).toFixed(2)}`).join(" ");
    return h("g", { class: field },
      h("path.area", { d: stretches.map((run) => `M${x(run[0])},100 ${line(run)} V100Z`).join("") }),
      h("path.line", { d: stretches.map((run) => `M${line(run)}h0`).join("") }));
  };
  const drawn = fields.filter((field, index) => !index || points.some((point) => point[field]));
  return h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, drawn.map(paths));
}

/** A line breaks where there is no value, and where the page was hidden. */
function runs(points, field) {
  const found = [];
  for (const [index, point] of points.entries()) {
    const before = points[index - 1];
    if (point[field] === null) continue;
    if (before?.[field] == null || point.at - before.at > GAP_S) found.push([]);
    found.at(-1).push(point);
  }
  return found;
}
