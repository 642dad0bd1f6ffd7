// Calls the server. Paths are relative to the page, so a proxy may put it under any prefix.

const KEY = `trtserve-token ${location.pathname}`;

export const session = {
  token: sessionStorage.getItem(KEY),
  onRefused() {},
  keep(token) {
    this.token = token;
    if (token) sessionStorage.setItem(KEY, token);
    else sessionStorage.removeItem(KEY);
  },
};

export const modelPath = (name, version) =>
  `models/${encodeURIComponent(name)}${version == null ? "" : `/versions/${version}`}`;

// A header is bytes, and the server compares UTF-8.
const bearer = (token) => `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
const UNREACHABLE = "the server cannot be reached";
const CANCELLED = "the upload was cancelled";

/** Throws the server's own words for an error. */
export async function call(method, path, { body, token = session.token, signal } = {}) {
  const headers = { authorization: bearer(token) };
  const response = await fetch(path, { method, headers, body, signal, cache: "no-store" }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (!response.ok) throw refusal(response.status, await response.text(), token);
  return response;
}

export const read = async (path, method = "GET") =>
  (await call(method, path, { signal: AbortSignal.timeout(15_000) })).json();

/** Posts `[field, text]` and `[field, File, path]` parts. Unlike fetch, XMLHttpRequest tells how much has been sent. */
export function postParts(url, parts, onProgress, signal) {
  // Not FormData, which writes a quote in a name as %22.
  const boundary = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const quoted = (text) => `"${text.replace(/["\\]/g, "\\$&").replace(/[\r\n]/g, " ")}"`;
  const pieces = parts.flatMap(([field, value, path]) => [
    `--${boundary}\r\nContent-Disposition: form-data; name=${quoted(field)}`,
    path === undefined ? "" : `; filename=${quoted(path)}`,
    "\r\n\r\n", value, "\r\n",
  ]);
  return new Promise((resolve, reject) => {
    if (signal.aborted) return reject(new Error(CANCELLED));
    const [request, token] = [new XMLHttpRequest(), session.token];
    request.open("POST", url);
    request.setRequestHeader("authorization", bearer(token));
    request.setRequestHeader("content-type", `multipart/form-data; boundary=${boundary}`);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.upload.onload = () => onProgress(1);
    request.onerror = () => reject(new Error("the upload broke off: the server is away, or a file has been changed or moved since it was chosen"));
    request.onabort = () => reject(new Error(CANCELLED));
    request.onload = () =>
      request.status === 202
        ? resolve(JSON.parse(request.responseText))
        : reject(refusal(request.status, request.responseText, token));
    signal.onabort = () => request.abort();
    request.send(new Blob([...pieces, `--${boundary}--\r\n`]));
  });
}

function refusal(status, text, token) {
  if (status === 401 && token === session.token) session.onRefused();
  let message = `the server, or a proxy before it, answered ${status}`;
  try {
    const { error } = JSON.parse(text);
    message = error?.message ?? error ?? message; // OpenAI's routes nest it.
  } catch {
    // A proxy's error page is not JSON.
  }
  return Object.assign(new Error(message), { status });
}
