// What the buttons do to the server.

import { call, modelPath, read } from "./api.js";
import { confirmDeletion, notify, save } from "./feedback.js";
import { count } from "./format.js";
import { isBuilding, link, refresh, route } from "./state.js";
import { changesForCallers, replacedByBuild } from "./version-notes.js";

const running = new Set();

/** A second press does nothing while the first is under way. */
async function act(doing, done, work) {
  if (running.has(doing)) return;
  running.add(doing);
  notify(doing, "busy");
  const outcome = await work().then(() => [done], (error) => [error.message, "bad"]);
  running.delete(doing);
  await refresh();
  notify(...outcome);
}

const release = ({ default: number, pinned, canary, versions }) =>
  JSON.stringify([number, pinned, canary, versions.map((each) => [each.version, each.created, each.staged, each.state === "ready"])]);

/** Does the work only if the model still stands as it did when the user was asked. */
export const change = (model, doing, done, work) =>
  act(doing, done, async () => {
    if (release(await read(`admin/${modelPath(model.name)}`)) !== release(model)) {
      throw new Error(`nothing was done, since the versions of ${model.name} have changed meanwhile. Look at them again, then choose`);
    }
    await work();
  });

/** Leaves the page of something deleted, unless the user has gone elsewhere meanwhile. */
function leave(name, destination) {
  if (route().page === "models" && route().name === name) location.hash = destination;
}

export const load = ({ name }) =>
  act(`loading ${name}`, `loaded ${name}`, () => call("POST", `v2/repository/${modelPath(name)}/load`));

/** Asking for a version's metadata loads it, and builds its engine again if the cache has lost that. */
export const loadVersion = ({ name, version, answers_for: [number] }) =>
  act(`loading version ${version} of ${name}`, `loaded version ${version} of ${name}`, () => call("GET", `v2/${modelPath(name, number)}`));

export const download = ({ name, version }) =>
  act(`fetching the engine of ${name}`, `fetched ${name}-${version}.engine`, async () => {
    const response = await call("GET", `admin/${modelPath(name, version)}/engine`);
    save(await response.blob(), `${name}-${version}.engine`);
  });

export async function deleteModel(model) {
  const { name, versions } = model;
  const consequence = `It stops serving, and its ${count(versions.length, "version")} cannot be brought back.`;
  if (!(await confirmDeletion(`Delete ${name}?`, consequence))) return;
  await change(model, `deleting ${name}`, `deleted ${name}`, async () => {
    await call("DELETE", `admin/${modelPath(name)}`);
    leave(name, link());
  });
}

export async function deleteVersion(model, version) {
  const what = `version ${version.version} of ${model.name}`;
  const others = model.versions.filter((other) => other !== version);
  const heir = others.findLast((other) => other.state === "ready" && !other.staged);
  let consequence = isBuilding(version) ? "Its build is cancelled." : "Its files are removed for good.";
  const isServing = model.serving === version.version;
  if (isServing) {
    consequence += heir ? ` Version ${heir.version} will serve instead.` : " The model will stop serving.";
  }
  if (model.canary && [model.default, model.canary.version].includes(version.version)) consequence += " The canary ends.";
  if (model.pinned === version.version && others.length) consequence += " The pin is cleared, so a later upload serves, unless it is staged.";
  else if (model.pinned && model.canary?.version === version.version) consequence += ` Version ${model.pinned} stays pinned, so later uploads do not serve.`;
  const warning = isServing && [replacedByBuild(model, heir?.version ?? 0), heir && changesForCallers(heir)];
  if (!(await confirmDeletion(`Delete ${what}?`, consequence, warning))) return;
  await change(model, `deleting ${what}`, `deleted ${what}`, async () => {
    await call("DELETE", `admin/${modelPath(model.name, version.version)}`);
    leave(model.name, others.length ? link("models", model.name) : link());
  });
}

export async function deleteEngine({ key }) {
  const what = `engine ${key.slice(0, 8)}`;
  if (!(await confirmDeletion(`Delete ${what}?`, "A version that needs it will build it again."))) return;
  await act(`deleting ${what}`, `deleted ${what}`, () => call("DELETE", `admin/engines/${key}`));
}
