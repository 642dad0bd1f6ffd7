// A model's canary beside its default.

import { h } from "./dom.js";
import { count, duration, number, sentence } from "./format.js";
import { badge, button, card, note, table } from "./parts.js";
import { endCanary, setCanary } from "./releases.js";
import { counted, link, state } from "./state.js";

export function canaryCard(model) {
  const fault = model.canary_error && note("bad", h("strong", "The canary takes no requests on this server."), ` ${sentence(model.canary_error)}`);
  const tally = state.tallies.of(model);
  if (!tally) return fault;
  const { version: tried, percent } = model.canary;
  const version = model.versions.find((each) => each.version === tried);
  const earlierFailures = counted(version)?.failures - tally.figures(tried).failures;
  return card("Canary",
    h(".actions",
      button("Change the share", () => setCanary(model, version), { class: "small" }),
      button("End the canary", () => endCanary(model), { class: "small" })),
    fault,
    table(["Version", ">Share", ">Answered", ">Failed", ">Median", ">p95"], [
      row(model, tally, tried, badge("busy", "Canary"), percent),
      row(model, tally, model.default, badge("good", "Default"), 100 - percent),
    ], { stacks: true }),
    h("p.muted", `Both over the ${period(tally.seconds)} that this page has watched. Requests that name a version count too.`,
      earlierFailures > 0 && ` Before that, version ${tried} failed ${count(earlierFailures, "request")} on this server.`));
}

const period = (seconds) => (seconds < 120 ? `${Math.round(seconds)} s` : count(Math.round(seconds / 60), "minute"));

function row(model, tally, version, role, percent) {
  const { requests, failures, p50, p95 } = tally.figures(version);
  return {
    key: version,
    cells: [
      [h("a.strong", { href: link("models", model.name, version) }, `v${version}`), " ", role],
      `${Number(percent.toFixed(6))}%`,
      requests.toLocaleString("en"),
      failures ? badge("bad", `${failures.toLocaleString("en")} (${number((100 * failures) / (requests + failures))}%)`) : 0,
      duration(p50),
      duration(p95),
    ],
  };
}
