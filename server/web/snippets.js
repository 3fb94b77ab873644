// A request as a shell command or a Python program. Neither ever holds the key.

import { BASE_URL, hasKey } from "./api.js";

const WIDTH = 80;
const BEYOND_OPENAI = ["top_k", "min_p", "repetition_penalty"]; // its client takes these in `extra_body`
const PYTHON_WORDS = { true: "True", false: "False", null: "None" };

export function curl({ route, body }) {
  // Nothing is special between single quotes, but for the single quote.
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(BASE_URL + route)}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $OCTAVO_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(literal(body, JSON.stringify, "  ", "  "))}`,
  ].join(" \\\n  ");
}

export function python({ body }) {
  const fields = Object.entries(body).filter(([name]) => !BEYOND_OPENAI.includes(name));
  const extras = Object.entries(body).filter(([name]) => BEYOND_OPENAI.includes(name));
  if (extras.length) fields.push(["extra_body", Object.fromEntries(extras)]);
  // Every escape that JSON.stringify writes means the same in Python.
  const scalar = (value) => (typeof value !== "string" && PYTHON_WORDS[value]) || JSON.stringify(value);
  const resource = body.messages ? "chat.completions" : "completions";
  const text = body.messages ? 'delta.content or ""' : "text";
  const key = hasKey() ? 'os.environ["OCTAVO_API_KEY"]' : '"unused"';
  return [
    ...(hasKey() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${scalar(`${BASE_URL}v1`)}, api_key=${key})`,
    `stream = client.${resource}.create(`,
    ...fields.map(([name, value]) => `    ${name}=${literal(value, scalar, "    ", "    ")},`),
    "    stream=True,",
    ")",
    "for chunk in stream:",
    `    print(chunk.choices[0].${text}, end="", flush=True)`,
    "print()",
  ].join("\n");
}

// JSON's and Python's lists and dictionaries are written alike: on one line if they fit.
function literal(value, scalar, margin, step) {
  if (value === null || typeof value !== "object") return scalar(value);
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Object.entries(value).map(
    ([key, item]) => (open === "{" ? `${scalar(key)}: ` : "") + literal(item, scalar, margin + step, step),
  );
  const line = open + items.join(", ") + close;
  if (margin.length + line.length <= WIDTH && !line.includes("\n")) return line;
  return `${open}\n${items.map((item) => margin + step + item).join(",\n")}\n${margin}${close}`;
}
