// Talking to the server: the key, errors and server-sent events.

// The folder above this module's, whatever prefix the server is mounted under.
export const BASE_URL = new URL("..", import.meta.url).href;

const KEY_ITEM = `octavo-key ${BASE_URL}`;
const STATS_TIMEOUT_MS = 10_000;

export class ApiError extends Error {
  constructor(message, { status = 0, param = null, code = null } = {}) {
    super(message);
    Object.assign(this, { status, param, code });
  }
}

// Where a browser blocks storage, even looking at it throws. The key then lasts until a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_ITEM));

export const hasKey = () => Boolean(key);

export function setKey(given) {
  key = given;
  withStorage((storage) => (key ? storage.setItem(KEY_ITEM, key) : storage.removeItem(KEY_ITEM)));
}

async function send(route, { body, signal }) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(BASE_URL + route, { ...options, cache: "no-store" }).catch(() => {
    throw new ApiError("The server does not answer.");
  });
  if (response.ok) return response;
  // A proxy's errors need not be JSON.
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered with HTTP ${response.status}.`;
  throw new ApiError(message, { ...error, status: response.status });
}

export async function getStats() {
  return (await send("stats", { signal: AbortSignal.timeout(STATS_TIMEOUT_MS) })).json();
}

// Yields a reply's chunks. It throws unless the stream reaches its proper end, also when it is aborted.
export async function* stream({ route, body }, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await send(route, { body: streamed, signal });
  let isWhole = false;
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") {
      isWhole = true;
      continue;
    }
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message, chunk.error);
    yield chunk;
  }
  if (!isWhole) throw new ApiError("The connection broke before the reply was finished.");
}

// Ends early if the connection breaks.
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
