// A request as a shell command and as a Python program. Each reads the API key from the environment.

import { entry, requestBody } from "./tensors.js";

const MOST_VALUES_SPELT_OUT = 256;
const PYTHON_WORDS = new Map([
  ["true", "True"], ["false", "False"],
  ["NaN", 'float("nan")'], ["Infinity", 'float("inf")'], ["-Infinity", 'float("-inf")'],
]);

function pythonInputs(inputs) {
  const data = ({ values, repeat }) =>
    `[${values.map((value) => PYTHON_WORDS.get(value) ?? value).join(", ")}]${repeat > 1 ? ` * ${repeat}` : ""}`;
  return ["inputs = [", ...inputs.map((input) => `    ${entry(input, data(input))},`), "]"];
}

/** The body is a quoted here-document, in which the shell expands nothing, and which has no size limit. */
export function curl(url, inputs, needsKey) {
  const key = needsKey ? ' -H "Authorization: Bearer $TRTSERVE_API_KEY"' : "";
  const command = `curl${key} '${url.replaceAll("'", "'\\''")}' --data-binary @-`;
  if (inputs.every(({ values, repeat }) => repeat === 1 || values.length * repeat <= MOST_VALUES_SPELT_OUT)) {
    return `${command} <<'END'\n${requestBody(inputs)}\nEND\n`;
  }
  const program = ["import json", ...pythonInputs(inputs), 'print(json.dumps({"inputs": inputs}))'];
  return [`python3 - <<'END' | ${command}`, ...program, "END", ""].join("\n");
}

export function python(url, inputs, needsKey) {
  return [
    "import json",
    ...(needsKey ? ["import os"] : []),
    "import sys",
    "from urllib.error import HTTPError, URLError",
    "from urllib.request import Request, urlopen",
    "",
    ...pythonInputs(inputs),
    `request = Request(${JSON.stringify(url)}, json.dumps({"inputs": inputs}).encode())`,
    ...(needsKey ? ['request.add_header("Authorization", "Bearer " + os.environ["TRTSERVE_API_KEY"])'] : []),
    "try:",
    "    with urlopen(request) as response:",
    "        answer = json.load(response)",
    "except HTTPError as error:",
    '    sys.exit(f"HTTP {error.code}: {error.read().decode()}")',
    "except URLError as error:",
    '    sys.exit(f"{request.full_url} cannot be reached: {error.reason}")',
    'for output in answer["outputs"]:',
    '    print(output["name"], output["shape"], output["data"])',
    "",
  ].join("\n");
}
