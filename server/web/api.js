// Talking to the server: the key, errors and server-sent events.

import { literal } from "./json.js";
import { recall, remember } from "./storage.js";

// The folder above this module's, whatever prefix the server is mounted under.
export const BASE_URL = new URL("..", import.meta.url).href;

const STATS_TIMEOUT_MS = 10_000;
const OUTAGE_STATUSES = [502, 503, 504];

export class ApiError extends Error {
  // An outage says nothing of the request, and is over once the server answers again.
  constructor(message, { status = 0, param = null, code = null, isOutage = false } = {}) {
    super(message);
    Object.assign(this, { status, param, code, isOutage });
  }
}

let key = recall("key");

export const hasKey = () => Boolean(key);

export function setKey(given) {
  key = given;
  remember("key", key);
}

async function send(route, { body, signal }) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const options = { method: body ? "POST" : "GET", body: body && literal(body), headers, signal };
  const response = await fetch(BASE_URL + route, { ...options, cache: "no-store" }).catch(() => {
    throw new ApiError("The server does not answer.", { isOutage: true });
  });
  if (response.ok) return response;
  // A proxy's errors need not be JSON.
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered with HTTP ${response.status}.`;
  const { status } = response;
  throw new ApiError(message, { ...error, status, isOutage: OUTAGE_STATUSES.includes(status) });
}

// With no name, the server picks the model.
export async function getStats(name) {
  const query = name ? `?${new URLSearchParams({ model: name })}` : "";
  return (await send(`stats${query}`, { signal: AbortSignal.timeout(STATS_TIMEOUT_MS) })).json();
}

export async function getModels() {
  return (await (await send("v1/models", {})).json()).data;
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
