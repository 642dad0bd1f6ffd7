// Draws a task's answer: labels, ranks or similarities. An entry is a text, or a picture from pictures.js.

import { h } from "./dom.js";
import { NONE, count, number } from "./format.js";
import { meter } from "./parts.js";
import { shownPicture } from "./pictures.js";

const LONGEST_SHOWN = 200;
const MOST_SHOWN = 50;
const MOST_COMPARED = 10;
const VALUES_SHOWN = 8;

/** Each takes the server's answer and the entries that were sent. */
export const ANSWERS = { classify: labels, rerank: ranks, embed: similarities };

const text = (whole) => h("span.wraps", whole.length > LONGEST_SHOWN ? `${whole.slice(0, LONGEST_SHOWN).toWellFormed()}…` : whole);
const shown = (entry) => (typeof entry === "string" ? text(entry) : shownPicture(entry));

const scored = (what, score) =>
  h("li", h(".what", what),
    h("strong", !Number.isFinite(score) ? NONE : score && Math.abs(score) < 0.0001 ? score.toExponential(1) : score.toFixed(4)),
    h("", { "aria-hidden": "true" }, meter(null, [score, "good"])));

const leftOut = (total, most, what) => total > most && h("p.muted", `Only the ${what} ${most} of ${total} are shown. Save as JSON has them all.`);

function labels({ data }, entries) {
  return [
    data.slice(0, MOST_SHOWN).map(({ index, labels: best }) =>
      h("", h("p.strong", shown(entries[index])), h("ol.scores", best.map(({ label, score }) => scored(text(label), score))))),
    leftOut(data.length, MOST_SHOWN, "first"),
  ];
}

function ranks({ results }, entries) {
  return [
    h("ol.scores", results.slice(0, MOST_SHOWN).map(({ index, relevance_score: score }, place) =>
      scored(h("span", h("span.muted", `${place + 1}. `), shown(entries[index])), score))),
    leftOut(results.length, MOST_SHOWN, "best"),
  ];
}

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);

function similarities({ data }, entries) {
  const vectors = data.slice(0, MOST_COMPARED).map(({ embedding }) => embedding);
  const pairs = vectors
    .flatMap((a, i) => vectors.slice(0, i).map((b, j) => [dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b)), entries[j], entries[i]]))
    .sort(([a], [b]) => b - a);
  const [first] = vectors;
  return [
    h("p", h("strong", `${count(data.length, "embedding")} of ${count(first.length, "value")}.`),
      h("span.muted", pairs.length ? " The cosine of each pair, closest first:" : " Send two or more to compare them.")),
    pairs.length
      ? h("ol.scores", pairs.map(([cosine, a, b]) => scored([shown(a), shown(b)], cosine)))
      : h("pre.code", first.slice(0, VALUES_SHOWN).map(number).join(", "), first.length > VALUES_SHOWN && ", …"),
    leftOut(data.length, MOST_COMPARED, "first"),
  ];
}
