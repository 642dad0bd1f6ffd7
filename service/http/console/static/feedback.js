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

/** Whether the user chose to delete. Focus starts on Cancel, and leaving the page cancels too. */
export function confirmDeletion(title, consequence) {
  const dialog = document.getElementById("question");
  render(dialog,
    h("h2", { id: "question-title" }, title),
    h("p.muted", consequence),
    h(".actions",
      button("Cancel", () => dialog.close(), { autofocus: true }),
      button("Delete", () => dialog.close("yes"), { class: "destroy" })));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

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
