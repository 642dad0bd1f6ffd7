// Reads values as people type and paste them: JSON, Python, and what NumPy and PyTorch print.
// Each comes out as the text of a JSON value, since JavaScript's numbers would round an INT64.

export const STRING = String.raw`"[^"\\]*(?:\\.[^"\\]*)*"`;
const PYTHON_STRING = String.raw`'[^'\\]*(?:\\.[^'\\]*)*'`;
/** The start of a call such as `array(` or `np.float32(`, and an argument such as `dtype=float32`. */
const CALL = String.raw`(?:(?:np|numpy|torch)\.[\w.]+|array|tensor|matrix)\(`;
const KEYWORD = String.raw`\b(?:dtype|device|shape|size|grad_fn|requires_grad)\s*=\s*(?:\([^)]*\)|[^\s,)]+)`;
const TOKEN = new RegExp(String.raw`(${CALL}|${KEYWORD})|b?(?:${STRING}|${PYTHON_STRING})|[[\]]|[^\s,;()[\]]+`, "g");
const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/;
const NUMBER = /^([+\u2212-]?)(?=\.?\d)0*(\d*)(?:\.(\d*))?(e[+-]?\d+)?$/i;
const WORDS = new Map([["nan", "NaN"], ["inf", "Infinity"], ["infinity", "Infinity"], ["true", "true"], ["false", "false"]]);
const ESCAPES = { n: "\n", r: "\r", t: "\t", "\\": "\\", "'": "'", '"': '"' };

/** Gives the flat `values`, and the `shape` that their brackets spell, or null if they spell none. */
export function readValues(text) {
  const [values, open, sizes] = [[], [], []];
  let [isRegular, outermost] = [true, 0];
  for (const [token, wrapping] of text.matchAll(TOKEN)) {
    if (wrapping) continue;
    if (token === "]") {
      const size = open.pop();
      isRegular &&= size !== undefined && (sizes[open.length] ??= size) === size;
      continue;
    }
    if (open.length) open[open.length - 1]++;
    else outermost++;
    if (token === "[") open.push(0);
    else values.push(readValue(token));
  }
  const isWhole = isRegular && !open.length && outermost === 1 && sizes.length > 0;
  return { values, shape: isWhole && sizes.reduce((product, size) => product * size, 1) === values.length ? sizes : null };
}

function readValue(token) {
  if (JSON_NUMBER.test(token)) return token;
  if (/^b?(["']).*\1$/s.test(token)) return JSON.stringify(readString(token));
  const [isNumber, sign, whole, fraction, exponent = ""] = NUMBER.exec(token) ?? [];
  if (isNumber) return `${sign && sign !== "+" ? "-" : ""}${whole || 0}${fraction ? `.${fraction}` : ""}${exponent}`;
  const [, minus, letters] = /^(?:([\u2212-])|\+)?(?:(?:np|numpy|torch|math)\.)?(.*?)_?$/s.exec(token);
  const word = WORDS.get(letters.toLowerCase());
  if (word === "Infinity") return minus ? "-Infinity" : word;
  if (word === "NaN" || (word && !minus)) return word;
  if (["...", "…"].includes(token)) throw new Error("the “...” stands for values that were left out in printing; paste the array's .tolist() instead");
  throw new Error(`${token.slice(0, 40)} is not a number, true, false or a string in quotes`);
}

function readString(token) {
  if (token.startsWith('"')) {
    try {
      return JSON.parse(token);
    } catch {
      // Python has escapes that JSON lacks.
    }
  }
  const isBytes = token.startsWith("b");
  const text = token.slice(isBytes ? 2 : 1, -1).replace(/\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)/gs,
    (whole, code) => (code.length > 1 ? String.fromCodePoint(parseInt(code.slice(1), 16)) : (ESCAPES[code] ?? whole)));
  if (!isBytes) return text;
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(text, (letter) => letter.charCodeAt(0)));
  } catch {
    throw new Error(`${token.slice(0, 40)} is not UTF-8, which a string must be`);
  }
}
