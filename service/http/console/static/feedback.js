// Asking first, and telling afterwards.

import { h, render } from "./dom.js";
import { sentence } from "./format.js";
import { button } from "./parts.js";

const NOTICE_MS = 5000;
let timer;

/** An error stays until it is dismissed or replaced. */
export function notify(text, tone = "good") {
  const show = (...children) => render(document.getElementById("notices"), children);
  clearTimeout(timer);
  show(h(".notice", { class: tone }, h("span", sentence(text)), tone === "bad" && button("Dismiss", () => show())));
  if (tone === "good") timer = setTimeout(show, NOTICE_MS);
}

/**
 * Gives null if the user cancels or leaves the page, and otherwise `{value}`, which is what `field.read` makes of the
 * field's text. Focus starts on the field, or else on Cancel.
 */
export function ask({ title, body, verb, tone = "primary", field }) {
  const dialog = document.getElementById("question");
  let answer = null;
  const onsubmit = (event) => {
    event.preventDefault();
    try {
      answer = { value: field?.read(dialog.querySelector("input").value) };
      dialog.close();
    } catch (error) {
      draw(error.message);
      dialog.querySelector("input").focus();
    }
  };
  const draw = (fault) => render(dialog, h("form.stack", { onsubmit },
    h("h2", { id: "question-title" }, title),
    body,
    field && h(".field", h("label", { for: "answer" }, field.label),
      h("input", { id: "answer", inputmode: "decimal", autocomplete: "off", "aria-invalid": fault && "true", "aria-describedby": "fault-answer" }),
      fault && h("p.fault", { id: "fault-answer", role: "alert" }, sentence(fault))),
    h(".actions", button("Cancel", () => dialog.close()), h("button.button", { class: tone }, verb))));
  render(dialog);
  draw();
  if (field) dialog.querySelector("input").value = field.text;
  dialog.showModal();
  dialog.querySelector("input")?.select();
  return new Promise((resolve) => (dialog.onclose = () => resolve(answer)));
}

export const confirmDeletion = (title, consequence, warning) =>
  ask({ title, body: [h("p.muted", consequence), warning], verb: "Delete", tone: "destroy" });

export const closeQuestion = () => document.getElementById("question").close();

export function save(blob, filename) {
  const anchor = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: filename });
  anchor.click();
  setTimeout(() => URL.revokeObjectURL(anchor.href), 60_000);
}

/** Not navigator.clipboard, which a page served over plain HTTP does not have. */
export function copy(text, what) {
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  if (isCopied) notify(`copied ${what}`);
  else notify("the browser refused to copy; select the text instead", "bad");
}
