// The frame around the pages, and the events that redraw it.

import { session } from "./api.js";
import { cachePage } from "./cache.js";
import { stopLooking } from "./chart.js";
import { h, render } from "./dom.js";
import { draftFor } from "./draft.js";
import { closeQuestion, notify } from "./feedback.js";
import { droppedFiles } from "./files.js";
import { count, runtime, sentence } from "./format.js";
import { modelPage } from "./model.js";
import { overviewPage } from "./overview.js";
import { button, note, standing } from "./parts.js";
import { pictureTaker, tryPictures } from "./playground.js";
import { signInPage, signOut } from "./sign-in.js";
import { link, poll, refresh, route, state } from "./state.js";
import { uploadPage } from "./upload.js";

const PAGES = new Map([["models", modelPage], ["upload", uploadPage], ["cache", cachePage]]);
const focusHeading = () => document.querySelector("h1")?.focus({ preventScroll: true });
let place;

state.redraw = () => {
  const { page, name } = route();
  const before = place;
  place = !session.token ? "sign-in" : state.models ? link(page, name ?? "") : "connecting";
  render(document.getElementById("app"), session.token ? frame(page, name) : signInPage());
  document.title = [session.token && (name || page), "trtserve"].filter(Boolean).join(" · ");
  if (place !== before) {
    closeQuestion();
    scrollTo(0, 0);
  }
  // Also when the button that had focus is gone, so that the keyboard is never left nowhere.
  if (place === "sign-in" && place !== before) document.getElementById("token").focus();
  else if (place !== before || (hadFocus && !hadFocus.isConnected)) focusHeading();
};

let hadFocus;
addEventListener("focusin", (event) => (hadFocus = event.target));

function frame(page, name) {
  return h(".frame",
    button("Skip to the page", focusHeading, { class: "skip" }),
    sidebar(page, name),
    h("main", { key: place },
      state.trouble && note("bad", sentence(state.trouble), " What is shown may be out of date. Trying again…"),
      state.models ? [withoutGpu(state.server), (PAGES.get(page) ?? overviewPage)()] : h("p.muted", "Connecting…")));
}

function sidebar(page, name) {
  const item = (href, isCurrent, ...text) => h("a", { key: href, href, "aria-current": isCurrent && "page" }, text);
  const model = (each, [tone, word]) =>
    item(link("models", each.name), page === "models" && name === each.name,
      h("span.dot", { class: tone, role: "img", "aria-label": word, title: word }),
      h("span.name", each.name), each.serving && h("small", `v${each.serving}`));
  const { server, models } = state;
  return h("aside.sidebar",
    h("a.brand", { href: link() }, h("img", { src: "console/icon.svg", alt: "" }), "trtserve"),
    h("nav", { "aria-label": "Pages" },
      item(link(), !PAGES.has(page), "Overview"),
      item(link("upload"), page === "upload", "Upload"),
      item(link("cache"), page === "cache", "Engine cache")),
    h("nav.models", { "aria-label": "Models" },
      h("h2", "Models"),
      models?.map((each) => model(each, standing(each))),
      state.faults.map((each) => model(each, ["bad", "Not served"]))),
    h("footer",
      server && h("p", runtime(server.runs_on), h("br"), `trtserve ${server.version} · ${count(server.workers, "worker")}`),
      button("Sign out", signOut)));
}

function withoutGpu({ runs_on, builder }) {
  const engines = builder.startsWith("onnxruntime") ? "No TensorRT engine is built" : "TensorRT engines are built and cached";
  return runs_on === "onnxruntime" &&
    note("warn", h("strong", "No GPU is in use."), ` ${engines}, and ONNX Runtime runs every model on the CPU.`);
}

addEventListener("hashchange", () => {
  closeQuestion();
  stopLooking();
  state.redraw();
  if (session.token) refresh();
});

const carriesFiles = (event) => session.token && state.models && event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => carriesFiles(event) && event.preventDefault());
addEventListener("drop", (event) => {
  if (!carriesFiles(event)) return;
  event.preventDefault();
  const [takePictures, files] = [pictureTaker(), [...event.dataTransfer.files]];
  const isPicture = ({ type }) => type.startsWith("image/");
  if (takePictures && (event.target.closest?.("form") || files.some(isPicture))) return takePictures(files);
  if (files.length && files.every(isPicture)) return tryPictures(files);
  const { page, name } = route();
  const target = ["models", "upload"].includes(page) ? name : undefined;
  if (draftFor(target).sending) notify("wait for this model's upload to end, or cancel it, and drop the files again", "bad");
  else draftFor(target).addFiles(droppedFiles(event.dataTransfer));
  location.hash = target ? link("upload", target) : link("upload");
});

addEventListener("paste", (event) => {
  const [takePictures, files] = [session.token && pictureTaker(), [...event.clipboardData.files]];
  if (!takePictures || !files.length) return;
  event.preventDefault();
  takePictures(files);
});

state.redraw();
poll();
