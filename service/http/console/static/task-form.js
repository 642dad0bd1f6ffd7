// Try it, for text and images: the request, its answer, and the request as code.

import { codeCard } from "./code-card.js";
import { h } from "./dom.js";
import { count, sentence } from "./format.js";
import { button, card, note, picker } from "./parts.js";
import { MOST_PICTURES, readPicture, shownPicture } from "./pictures.js";
import { jsonSnippets } from "./snippets.js";
import { identity, state } from "./state.js";
import { ANSWERS } from "./task-answers.js";
import { Trial } from "./trial.js";

const PATHS = { embed: "v1/embeddings", rerank: "v1/rerank", classify: "v1/classify" };
const EXAMPLES = {
  embed: "A cat sleeps on the sofa.\nThe kitten is taking a nap.\nInterest rates rose again.",
  rerank: "I like cats.\nIt rained all day.",
  classify: "What a wonderful film!",
};
/** The choices of a prompt, beside those that the model names, which start with a colon. */
const [DEFAULT_PROMPT, OWN_PROMPT] = ["default", "own"];
const drafts = new Map();

function draftOf(version) {
  const { task } = version.engine;
  if (!drafts.has(identity(version))) {
    const typed = { query: "Is it raining?", lines: EXAMPLES[task.kind], choice: DEFAULT_PROMPT, prompt: "", pictures: [] };
    drafts.set(identity(version), { task, ...typed, fault: null, code: {}, trial: new Trial() });
  }
  return drafts.get(identity(version));
}

function edit(draft, fields) {
  Object.assign(draft, { fault: null, code: {} }, fields);
  state.redraw();
}

/** A file that is refused does not keep the others out. */
export async function addPictures(version, files) {
  const draft = draftOf(version);
  if (draft.pictures.length + files.length > MOST_PICTURES) return edit(draft, { fault: `a request takes up to ${MOST_PICTURES} pictures; choose fewer` });
  const [added, faults] = [[], []];
  for (const file of files) await readPicture(file).then((picture) => added.push(picture), (error) => faults.push(error.message));
  edit(draft, { pictures: [...draft.pictures, ...added], fault: faults[0] });
}

/** `target` says how the version is called, as playground.js makes it. */
export function taskForm(version, target) {
  const draft = draftOf(version);
  const { kind, takes } = draft.task;
  const entries = takes === "image" ? draft.pictures : draft.lines.split("\n").filter((line) => line.trim());
  const inputs = entries.map((entry) => entry.url ?? entry);
  const fields = { ...promptFields(draft), ...(kind === "rerank" ? { query: draft.query, documents: inputs } : { input: inputs }) };
  const body = (number) => ({ model: number == null ? target.name : `${target.name}:${number}`, ...fields });
  const typed = Object.entries(fields).flat(2);
  const canSend = target.canSend && entries.length > 0;
  const onsubmit = (event) => {
    event.preventDefault();
    if (canSend) draft.trial.send({ path: PATHS[kind], body: JSON.stringify(body(target.number)), typed, read: (text) => ANSWERS[kind](JSON.parse(text), entries) });
  };
  const named = target.numberInCode;
  return [
    h(".pair",
      card("Request", takes === "text" && h("span.muted", `Text is cut at ${count(draft.task.max_tokens, "token")}`),
        h("form.stack", { onsubmit },
          takes === "image" ? pictureFields(version, draft) : textFields(draft),
          draft.fault && note("bad", sentence(draft.fault)),
          h(".actions", target.hint && h("span.muted", target.hint), draft.trial.buttons(canSend)))),
      draft.trial.answerCard(typed, target)),
    canSend && codeCard(PATHS[kind], jsonSnippets(body(named)), (draft.code[named] ??= {})),
  ];
}

function promptFields({ choice, prompt }) {
  if (choice === DEFAULT_PROMPT) return {};
  return choice === OWN_PROMPT ? { prompt } : { prompt_name: choice.slice(1) };
}

function textFields(draft) {
  const { kind, prompts, default_prompt: usual } = draft.task;
  const field = (label, tag, name, props, ...children) =>
    h(".field", h("label", { for: `try-${name}` }, label),
      h(tag, { id: `try-${name}`, value: draft[name], oninput: ({ target }) => edit(draft, { [name]: target.value }), ...props }, children));
  const option = (value, text) => h("option", { value }, text);
  return [
    kind === "rerank" && field("Query", "input", "query", { dir: "auto" }),
    field(kind === "rerank" ? "Documents, one a line" : "Sentences, one a line", "textarea", "lines", { rows: 4, dir: "auto" }),
    field("Prompt", "select", "choice", {},
      option(DEFAULT_PROMPT, usual ? `The model's default: ${JSON.stringify(usual)}` : "None"),
      Object.entries(prompts).filter(([, text]) => text || usual).map(([name, text]) => option(`:${name}`, `${name}: ${JSON.stringify(text)}`)),
      option(OWN_PROMPT, "Your own")),
    draft.choice === OWN_PROMPT && field(`Put before ${kind === "rerank" ? "the query" : "each sentence"}`, "input", "prompt", { autocapitalize: "none" }),
  ];
}

const pictureFields = (version, draft) => [
  picker("label.dropzone", "Pictures", { multiple: true, accept: "image/jpeg,image/png,image/webp" }, (files) => addPictures(version, files),
    h("strong", "Drop, paste or choose pictures"), h("span.muted", "JPEG, PNG or WebP")),
  h("ul.files", draft.pictures.map((picture, index) =>
    h("li", h("span.muted", `input[${index}]`), shownPicture(picture),
      button("Remove", () => edit(draft, { pictures: draft.pictures.toSpliced(index, 1) }), { class: "small", "aria-label": `Remove ${picture.name}` })))),
];
