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

export const tensorSnippets = (inputs) => ({
  curl(url, needsKey) {
    if (inputs.every(({ values, repeat }) => repeat === 1 || values.length * repeat <= MOST_VALUES_SPELT_OUT)) {
      return curl(url, needsKey, requestBody(inputs));
    }
    const program = ["import json", ...pythonInputs(inputs), 'print(json.dumps({"inputs": inputs}))'];
    return [`python3 - <<'END' | ${curlCommand(url, needsKey)}`, ...program, "END", ""].join("\n");
  },
  Python: (url, needsKey) => python(url, needsKey, [...pythonInputs(inputs), 'body = {"inputs": inputs}'],
    ['for output in answer["outputs"]:', '    print(output["name"], output["shape"], output["data"])']),
});

/** For a body of strings and lists of them, whose JSON is also Python. */
export const jsonSnippets = (body) => ({
  curl: (url, needsKey) => curl(url, needsKey, JSON.stringify(body)),
  Python: (url, needsKey) => python(url, needsKey, [`body = ${JSON.stringify(body, null, 4)}`], ["print(json.dumps(answer))"]),
});

const curlCommand = (url, needsKey) =>
  `curl${needsKey ? ' -H "Authorization: Bearer $TRTSERVE_API_KEY"' : ""} '${url.replaceAll("'", "'\\''")}' --data-binary @-`;

/** The body is a quoted here-document, in which the shell expands nothing, and which has no size limit. */
const curl = (url, needsKey, json) => `${curlCommand(url, needsKey)} <<'END'\n${json}\nEND\n`;

/** Goes between lines that make `body` and lines that print `answer`. */
function python(url, needsKey, making, printing) {
  return [
    "import json",
    ...(needsKey ? ["import os"] : []),
    "import sys",
    "from urllib.error import HTTPError, URLError",
    "from urllib.request import Request, urlopen",
    "",
    ...making,
    `request = Request(${JSON.stringify(url)}, json.dumps(body).encode())`,
    ...(needsKey ? ['request.add_header("Authorization", "Bearer " + os.environ["TRTSERVE_API_KEY"])'] : []),
    "try:",
    "    with urlopen(request) as response:",
    "        answer = json.load(response)",
    "except HTTPError as error:",
    '    sys.exit(f"HTTP {error.code}: {error.read().decode()}")',
    "except URLError as error:",
    '    sys.exit(f"{request.full_url} cannot be reached: {error.reason}")',
    ...printing,
    "",
  ].join("\n");
}
