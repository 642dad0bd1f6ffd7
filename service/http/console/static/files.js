// The files that a user chooses or drops, each as `{file, path, folder}`, and which of them a model needs.

import { hubFiles } from "./hub-files.js";

export const baseName = (path) => path.split("/").at(-1);
export const isOnnx = ({ path }) => /\.onnx$/i.test(path);
const isHidden = (name) => name.startsWith(".");

/** From a file input. A folder's files lose that folder's name, and the hidden ones are left out. */
export const chosenFiles = (list) =>
  [...list].flatMap((file) => {
    if (!file.webkitRelativePath) return { file, path: file.name };
    const [folder, ...names] = file.webkitRelativePath.split("/");
    return names.some(isHidden) ? [] : { file, path: names.join("/"), folder };
  });

/** From a drop, during whose event it must be called. A folder dropped beside other things keeps its name. */
export async function droppedFiles({ items }) {
  const dropped = [...items].filter((item) => item.kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const found = await Promise.all(dropped.map(async ([entry, file]) => {
    if (!entry?.isDirectory) return { file, path: file.name };
    if (dropped.length > 1) return isHidden(entry.name) ? [] : filesUnder(entry, `${entry.name}/`);
    return (await filesUnder(entry, "")).map((each) => ({ ...each, folder: entry.name }));
  }));
  return found.flat();
}

async function filesUnder(directory, prefix) {
  const [reader, found] = [directory.createReader(), []];
  for (let entries; (entries = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
    for (const entry of entries.filter(({ name }) => !isHidden(name))) {
      const path = prefix + entry.name;
      if (entry.isDirectory) found.push(...(await filesUnder(entry, `${path}/`)));
      else found.push({ file: await new Promise((resolve, reject) => entry.file(resolve, reject)), path });
    }
  }
  return found;
}

/**
 * Sorts out the files, of which the ONNX ones have an `outline`. Gives the `graph`, the files that are `sent`,
 * the weight files that are `missing`, the paths of `rivals` where several are each a whole model, and for a
 * Hugging Face model what `hubFiles` found, as `hub`.
 */
export function survey(files) {
  const hub = hubFiles(files.map(({ path }) => path));
  const graphs = files.filter((each) => each.outline && (!hub || each.path === hub.main));
  const graph = graphs.length === 1 ? graphs[0] : undefined;
  const locations = graph?.outline.weights.map((location) => location.split(/[\\/]/).filter((name) => name && name !== ".").join("/")) ?? [];
  const weights = locations.map((location) => findWeights(location, locations, graph, files));
  const isNeeded = (each) => (hub ? each.path === hub.main || hub.others.includes(each.path) : !graph || each === graph);
  return {
    hub,
    graph,
    sent: files.filter((each) => isNeeded(each) || weights.includes(each)),
    missing: locations.filter((_, index) => !weights[index]),
    rivals: hub?.rivals ?? graphs.map(({ path }) => path),
  };
}

/** Looks where the server does: beside the graph, under the location itself, then under its last name. */
function findWeights(location, locations, graph, files) {
  const paths = [graph.path.replace(/[^/]*$/, "") + location, location];
  if (locations.filter((other) => baseName(other) === baseName(location)).length === 1) paths.push(baseName(location));
  return paths.map((path) => files.find((each) => each.path === path)).find(Boolean);
}
