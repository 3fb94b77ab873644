// A request as a shell command or a Python program. Neither ever holds the key.

import { BASE_URL, hasKey } from "./api.js";
import { literal } from "./json.js";

// The arguments that the openai client has, of the fields that the page sends. The rest go in `extra_body`.
const SHARED_ARGUMENTS = [
  "model",
  "temperature",
  "max_tokens",
  "top_p",
  "presence_penalty",
  "frequency_penalty",
  "seed",
  "stop",
  "logprobs",
];
const CHAT_ARGUMENTS = [...SHARED_ARGUMENTS, "messages", "response_format", "top_logprobs"];
const COMPLETION_ARGUMENTS = [...SHARED_ARGUMENTS, "prompt"];
const PYTHON_WORDS = { true: "True", false: "False", null: "None" };
const PYTHON_STYLE = { words: PYTHON_WORDS, margin: "    ", indent: "    " };
const LONGEST_ARGUMENT = 30_000; // characters, of up to 3 bytes each. Linux refuses an argument of 128 KiB.

export function curl({ route, body }) {
  // Nothing is special between single quotes, but for the single quote.
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const json = literal(body, { margin: "  ", indent: "  " });
  return [
    `curl ${quoted(BASE_URL + route)}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $OCTAVO_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    json.length > LONGEST_ARGUMENT ? `--data-binary @- <<'JSON'\n  ${json}\nJSON` : `-d ${quoted(json)}`,
  ].join(" \\\n  ");
}

export function python({ body }) {
  const known = body.messages ? CHAT_ARGUMENTS : COMPLETION_ARGUMENTS;
  const fields = Object.entries(body).filter(([name]) => known.includes(name));
  const extras = Object.entries(body).filter(([name]) => !known.includes(name));
  if (extras.length) fields.push(["extra_body", Object.fromEntries(extras)]);
  const resource = body.messages ? "chat.completions" : "completions";
  const text = body.messages ? 'delta.content or ""' : "text";
  const key = hasKey() ? 'os.environ["OCTAVO_API_KEY"]' : '"unused"';
  return [
    ...(hasKey() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(`${BASE_URL}v1`)}, api_key=${key})`,
    `stream = client.${resource}.create(`,
    ...fields.map(([name, value]) => `    ${name}=${literal(value, PYTHON_STYLE)},`),
    "    stream=True,",
    ")",
    "for chunk in stream:",
    `    print(chunk.choices[0].${text}, end="", flush=True)`,
    "print()",
  ].join("\n");
}
