// Tensors to and from JSON. Values stay text throughout: JavaScript's own parser would round an INT64,
// and refuses NaN.

import { STRING, readValues } from "./values.js";

const MOST_VALUES = 2 ** 25;

/** The shape that nested values spell, if the input can take it. Otherwise they only fill the shape as typed. */
export function shapeOfValues({ dims }, text) {
  try {
    const { shape } = readValues(text);
    const fits = shape?.length === dims.length && dims.every(({ min, max }, axis) => min !== max || shape[axis] === min);
    return fits ? shape : null;
  } catch {
    return null; // readInput says what is wrong.
  }
}

/** Takes a shape and values as typed. The values may be nested, and are repeated to fill the shape. */
export function readInput({ name, datatype }, typed) {
  const fail = (why) => {
    throw new Error(`input ${JSON.stringify(name)}: ${why}`);
  };
  const sizes = typed.shape.replace("torch.Size", "").split(/[\s,xX×()[\]]+/).filter(Boolean);
  if (!sizes.every((size) => /^\d{1,10}$/.test(size))) fail("write its shape as whole numbers, like 1, 3");
  const shape = sizes.map(Number);
  const total = shape.reduce((product, size) => product * size, 1);
  if (total > MOST_VALUES) fail(`${total} values are too many to send from a page`);
  let values;
  try {
    ({ values } = readValues(typed.values));
  } catch (error) {
    fail(error.message);
  }
  // NumPy and Python write a whole float as 1.0, which an integer input would refuse.
  if (datatype.includes("INT")) values = values.map((value) => value.replace(/^(-?\d+)\.0+$/, "$1"));
  if (!total) return { name, datatype, shape, values: [], repeat: 1 };
  if (!values.length || total % values.length) fail(`its shape holds ${total} values, which ${values.length} cannot fill evenly`);
  return { name, datatype, shape, values, repeat: total / values.length };
}

/** An input's entry in a request, given its data as text. It reads the same in JSON and in Python. */
export const entry = ({ name, datatype, shape }, data) =>
  `{"name": ${JSON.stringify(name)}, "datatype": "${datatype}", "shape": [${shape.join(", ")}], "data": ${data}}`;

export function requestBody(inputs) {
  const data = ({ values, repeat }) => `[${`${values.join(",")},`.repeat(repeat).slice(0, -1)}]`;
  return `{"inputs": [${inputs.map((input) => entry(input, data(input))).join(", ")}]}`;
}

/** The answer, with each output's data cut to its first `most` values, as text. */
export function readAnswer(text, most) {
  const landmark = new RegExp(String.raw`("data"\s*:\s*\[)|${STRING}`, "g");
  const value = new RegExp(String.raw`[\s,]*(${STRING}|[^\s,\]]+)`, "y");
  let [kept, from] = ["", 0];
  for (let found; (found = landmark.exec(text)); ) {
    if (!found[1]) continue;
    const values = [];
    let end = (value.lastIndex = landmark.lastIndex);
    for (let next; (next = value.exec(text)); ) {
      end = value.lastIndex;
      if (values.length < most) values.push(next[1]);
      else if (!next[1].startsWith('"')) break; // No number holds a bracket, so the rest can be skipped.
    }
    kept += `${text.slice(from, found.index)}"data":${JSON.stringify(values)}`;
    from = landmark.lastIndex = text.indexOf("]", end) + 1;
  }
  return JSON.parse(kept + text.slice(from));
}
