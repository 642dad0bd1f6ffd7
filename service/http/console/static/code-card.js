// A trial request as code, to read and to copy.

import { h } from "./dom.js";
import { copy } from "./feedback.js";
import { button, card, segments } from "./parts.js";
import { state } from "./state.js";

const CODE_SHOWN = 4000;
let language = "curl";

/** `writers` has a function for each language, of the URL and whether a key is needed. `written` keeps what they gave. */
export function codeCard(path, writers, written) {
  const url = new URL(path, location.href);
  url.username = url.password = "";
  const needsKey = state.server.needs_api_key;
  const code = (written[`${language} ${url} ${needsKey}`] ??= writers[language](url.href, needsKey));
  return card("As code",
    h(".actions",
      segments(Object.keys(writers), language, (name) => (language = name)),
      button("Copy", () => copy(code, `as ${language}`), { class: "small" })),
    h("pre.code", { tabindex: 0 }, code.slice(0, CODE_SHOWN),
      code.length > CODE_SHOWN && h("span.muted", " … Copy takes all of it.")));
}
