// Promoting, trying a canary, rolling back and unpinning. Each says what it will do, and asks first.

import { change } from "./actions.js";
import { call, modelPath } from "./api.js";
import { h } from "./dom.js";
import { ask } from "./feedback.js";
import { changesForCallers, replacedByBuild } from "./version-notes.js";

const FIRST_PERCENT = 10;
const STAYS_PINNED = "so later uploads do not serve until you unpin it or promote one.";

const put = (model, doing, done, choice) =>
  change(model, doing, done, () => call("PUT", `admin/${modelPath(model.name)}/serving`, { body: JSON.stringify(choice) }));

const newestReleased = ({ versions }) => versions.findLast((each) => each.state === "ready" && !each.staged);
const endsCanary = ({ canary }, kept) => canary && canary.version !== kept && ` The canary of version ${canary.version} ends.`;

export async function promote(model, version) {
  const { version: number } = version;
  const newer = newestReleased(model)?.version;
  const body = [
    h("p.muted", "It will answer every request that names no version.", endsCanary(model, number),
      newer > number ? ` Since version ${newer} is newer, it is pinned, ${STAYS_PINNED}` : " A later upload replaces it, unless that is staged."),
    !(newer > number) && replacedByBuild(model, number),
    changesForCallers(version),
  ];
  if (!(await ask({ title: `Promote version ${number} of ${model.name}?`, body, verb: "Promote" }))) return;
  await put(model, `promoting version ${number} of ${model.name}`, `promoted version ${number} of ${model.name}`, { version: number, pin: false });
}

export async function rollBack(model, version) {
  const { version: number } = version;
  const body = [
    h("p.muted", `It will answer every request that names no version. It is pinned, ${STAYS_PINNED}`, endsCanary(model, number)),
    changesForCallers(version),
  ];
  if (!(await ask({ title: `Roll ${model.name} back to version ${number}?`, body, verb: "Roll back" }))) return;
  await put(model, `rolling ${model.name} back`, `rolled ${model.name} back to version ${number}`, { version: number });
}

export async function unpin(model) {
  const newest = newestReleased(model);
  const isSwitch = newest && newest.version !== model.pinned;
  const body = [
    h("p.muted", newest && `Version ${newest.version} ${isSwitch ? "will serve instead" : "stays the default"}, as the newest that is ready and not staged. `,
      "A later upload serves, unless it is staged.", endsCanary(model)),
    replacedByBuild(model, newest?.version ?? 0),
    isSwitch && changesForCallers(newest),
  ];
  if (!(await ask({ title: `Unpin ${model.name}?`, body, verb: "Unpin" }))) return;
  await put(model, `unpinning ${model.name}`, `unpinned ${model.name}`, { version: null });
}

/** Starts a canary, or changes its share. */
export async function setCanary(model, version) {
  const { version: number } = version;
  const isRunning = model.canary?.version === number;
  const answer = await ask({
    title: isRunning ? `Change the share of version ${number}` : `Try version ${number} of ${model.name} as a canary?`,
    body: [
      h("p.muted", `It answers a share of the requests that name no version. Version ${model.default} answers the rest, and is pinned.`,
        endsCanary(model, number)),
      changesForCallers(version),
    ],
    field: { label: "Percent of requests", text: String(isRunning ? model.canary.percent : FIRST_PERCENT), read: readPercent },
    verb: isRunning ? "Change" : "Start",
  });
  if (!answer) return;
  await put(model, `giving version ${number} of ${model.name} its share`, `gave version ${number} of ${model.name} ${answer.value}% of the requests`,
    { version: model.default, canary: { version: number, percent: answer.value } });
}

export async function endCanary(model) {
  const body = h("p.muted", `Version ${model.default} will answer every request that names no version. It stays pinned, ${STAYS_PINNED}`);
  if (!(await ask({ title: `End the canary of version ${model.canary.version}?`, body, verb: "End" }))) return;
  await put(model, `ending the canary of ${model.name}`, `ended the canary of ${model.name}`, { version: model.default });
}

/** A phone's keypad may have a comma and no point. */
function readPercent(text) {
  const digits = /^\s*(\d+\.?\d*|\.\d+|\d*,\d\d?)\s*%?\s*$/.exec(text)?.[1];
  const percent = Number(digits?.replace(",", "."));
  if (!(percent <= 100)) throw new Error("write a number from 0 to 100, such as 10 or 0.5");
  return percent;
}
