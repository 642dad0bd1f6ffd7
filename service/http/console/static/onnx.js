// Reads from an ONNX file what an upload must be checked against: its weight files, inputs and outputs.
// It steps over the weights themselves, so a file of any size is read at once.

const WINDOW_BYTES = 1 << 18;
const LONGEST_TEXT_BYTES = 1 << 16;
const LONGEST_HEAD_BYTES = 20;
const [VARINT, FIXED64, DELIMITED, FIXED32] = [0, 1, 2, 5];
const EXTERNAL = 1;

/** The fields of onnx.proto that are read: for each message, a field's number gives its name and its type. */
const MESSAGES = {
  model: { 7: ["graph", "graph"], 25: ["functions", "function"] },
  function: { 7: ["node", "node"] },
  graph: {
    1: ["node", "node"], 5: ["initializer", "tensor"], 11: ["input", "value"], 12: ["output", "value"],
    15: ["sparse_initializer", "sparse"],
  },
  node: { 5: ["attribute", "attribute"] },
  attribute: {
    5: ["t", "tensor"], 6: ["g", "graph"], 10: ["tensors", "tensor"], 11: ["graphs", "graph"],
    22: ["sparse_tensor", "sparse"], 23: ["sparse_tensors", "sparse"],
  },
  sparse: { 1: ["values", "tensor"], 2: ["indices", "tensor"] },
  tensor: { 8: ["name", "text"], 13: ["external_data", "entry"], 14: ["data_location"] },
  entry: { 1: ["key", "text"], 2: ["value", "text"] },
  value: { 1: ["name", "text"] },
};

/** Gives `{weights, inputs, outputs}`, each a list of names, or null for a file that is no ONNX model. */
export async function readOutline(file) {
  const reader = new Reader(file);
  const model = await reader.message("model", file.size).catch(() => null);
  const graph = model?.graph?.[0];
  if (!graph?.output) return null;
  const names = (values = []) => values.map((value) => value.name?.[0] ?? "");
  const constants = new Set(names(graph.initializer));
  return {
    weights: [...reader.locations],
    inputs: names(graph.input).filter((name) => !constants.has(name)),
    outputs: names(graph.output),
  };
}

class Reader {
  /** Of every external tensor met so far. */
  locations = new Set();
  #file;
  #window = new Uint8Array();
  #windowAt = 0;
  #at = 0;

  constructor(file) {
    this.#file = file;
  }

  /** Reads up to the byte `end`. Every field of the result is a list. */
  async message(type, end) {
    const fields = {};
    while (this.#at < end) {
      await this.#fetch(LONGEST_HEAD_BYTES);
      const tag = this.#varint();
      if (tag < 8) throw new RangeError("no field has the number 0");
      const [name, fieldType] = MESSAGES[type][Math.floor(tag / 8)] ?? [];
      const value = await this.#value(tag % 8, fieldType, end);
      if (name && value !== undefined) (fields[name] ??= []).push(value);
    }
    if (this.#at > end) throw new RangeError("a field is longer than its message");
    if (fields.data_location?.[0] === EXTERNAL) {
      const location = fields.external_data?.find((entry) => entry.key?.[0] === "location")?.value?.[0];
      if (location) this.locations.add(location);
    }
    return fields;
  }

  async #value(wireType, type, end) {
    if (wireType === VARINT) return this.#varint();
    if (![FIXED32, FIXED64, DELIMITED].includes(wireType)) throw new RangeError("this is not protobuf");
    const size = wireType === DELIMITED ? this.#varint() : wireType === FIXED32 ? 4 : 8;
    const isRead = wireType === DELIMITED && type && this.#at + size <= end;
    if (isRead && type !== "text") return this.message(type, this.#at + size);
    let text;
    if (isRead && size <= LONGEST_TEXT_BYTES) {
      await this.#fetch(size);
      text = new TextDecoder().decode(this.#window.subarray(this.#at - this.#windowAt).subarray(0, size));
    }
    this.#at += size;
    return text;
  }

  /** Makes the window hold the next `size` bytes, or all that are left. */
  async #fetch(size) {
    if (Math.min(this.#at + size, this.#file.size) <= this.#windowAt + this.#window.length) return;
    this.#windowAt = this.#at;
    this.#window = new Uint8Array(await this.#file.slice(this.#at, this.#at + WINDOW_BYTES).arrayBuffer());
  }

  #varint() {
    for (let [value, scale] = [0, 1]; scale < 2 ** 70; scale *= 128) {
      const byte = this.#window[this.#at++ - this.#windowAt];
      value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
    throw new RangeError("a number does not end");
  }
}
