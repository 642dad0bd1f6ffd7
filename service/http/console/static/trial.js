// A trial request of any kind: sending it, cancelling it, and its answer, which is marked once the request changes.

import { call } from "./api.js";
import { h } from "./dom.js";
import { save } from "./feedback.js";
import { duration, sentence } from "./format.js";
import { badge, button, cancelButton, card, note } from "./parts.js";
import { state } from "./state.js";

export class Trial {
  #sending = null;
  #outcome = null;

  /**
   * Posts `body`. `read` takes the answer's text, and gives the elements that show it.
   * `typed` lists what the request was made from, to be compared with what is typed later.
   */
  async send({ path, body, typed, read }) {
    if (this.#sending) return;
    const [sending, began] = [new AbortController(), performance.now()];
    this.#sending = sending;
    state.redraw();
    try {
      const response = await call("POST", path, { body, signal: sending.signal });
      const text = await response.text();
      this.#outcome = { typed, seconds: (performance.now() - began) / 1000, text, headers: response.headers, shown: read(text) };
    } catch (error) {
      this.#outcome = sending.signal.aborted ? { isCancelled: true } : { typed, error: error.message };
    }
    this.#sending = null;
    state.redraw();
  }

  /** Send, which submits the form that holds it, and Cancel while a request is under way. */
  buttons(canSend) {
    return [
      h("button.button.primary", { "aria-disabled": String(Boolean(this.#sending) || !canSend) }, this.#sending ? "Sending…" : "Send"),
      this.#sending && cancelButton("Cancel", () => this.#sending.abort()),
    ];
  }

  /** `target` has the `name` and `number` that requests are sent to. */
  answerCard(typedNow, target) {
    if (!this.#outcome) return card("Answer", null, h("p.empty", this.#sending ? "Waiting for the answer…" : "Send the request to see its outputs."));
    const { typed, seconds, error, isCancelled } = this.#outcome;
    if (isCancelled) return card("Answer", null, h("p.empty", { role: "status" }, this.#sending ? "Waiting for the answer…" : "The request was cancelled."));
    const isChanged = typedNow.length !== typed.length || typedNow.some((text, index) => text !== typed[index]);
    const isOld = isChanged || Boolean(this.#sending);
    return card("Answer", isOld ? badge("warn", "Old answer") : !error && badge("good", `${duration(seconds)} there and back`),
      isOld && h("p.muted", { role: "status" }, this.#sending ? "Waiting for the new answer…" : "The request has changed since. Send it again."),
      h(".stack", { class: isOld && "old" }, error ? note("bad", sentence(error)) : answer(this.#outcome, target)));
  }
}

function answer({ text, headers, shown }, { name, number }) {
  const spent = (stage) => duration(new RegExp(`${stage};dur=([\\d.]+)`).exec(headers.get("server-timing"))?.[1] / 1000 || 0);
  return [
    headers.has("trtserve-fallback") && note("warn", "The request lay outside the engine's ranges, so the CPU answered it."),
    shown,
    h(".actions",
      h("span.muted", { role: "status" }, `Version ${number} · waited ${spent("queue")} · ran ${spent("compute")}`),
      button("Save as JSON", () => save(new Blob([text]), `${name}-answer.json`))),
  ];
}
