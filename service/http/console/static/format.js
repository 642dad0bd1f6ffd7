// Numbers and times, as people read them.

const figures = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const relative = new Intl.RelativeTimeFormat("en");
const RUNTIMES = { tensorrt: "TensorRT", "tensorrt-rtx": "TensorRT-RTX", onnxruntime: "ONNX Runtime" };

export const NONE = "–";
export const number = (value) => (value == null ? NONE : figures.format(value));
export const count = (value, noun) => `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
export const small = (value) => (value && Math.abs(value) < 0.001 ? value.toExponential(1) : number(value));
/** Leaves a first word alone if it may be a name, such as that of an option or a file. */
export const sentence = (text) => text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()).replace(/(?<![.?])$/, ".");
export const runtime = (name) => `${RUNTIMES[name]} on the ${name === "onnxruntime" ? "CPU" : "GPU"}`;

export function duration(seconds) {
  if (seconds == null) return NONE;
  return seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;
}

export function bytes(size) {
  if (size == null) return NONE;
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), 4);
  return `${number(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A size as an option takes it, with nothing rounded away. */
export function exactBytes(size) {
  const power = [4, 3, 2, 1].find((each) => size % 1024 ** each === 0) ?? 0;
  return `${size / 1024 ** power}${["", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  if (Number.isNaN(seconds)) return NONE;
  const [unit, size] = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, s]) => seconds >= s) ?? [];
  return unit ? relative.format(-Math.floor(seconds / size), unit) : "just now";
}
