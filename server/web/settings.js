// The settings panel, and the request fields that it stands for. The server checks their ranges.

import { byId, element, setNotice } from "./dom.js";
import { parseAsTyped } from "./json.js";
import { schemaHint } from "./schema-hint.js";
import { recall, remember } from "./storage.js";

const ALTERNATIVES = 5;
const NUMBERS = [
  { name: "temperature", label: "Temperature", usual: 1 },
  { name: "max_tokens", label: "Max tokens", usual: "no limit", isWhole: true },
  { name: "top_p", label: "Top p", usual: 1 },
  { name: "top_k", label: "Top k", usual: "off", isWhole: true },
  { name: "min_p", label: "Min p", usual: 0 },
  { name: "repetition_penalty", label: "Repetition penalty", usual: 1 },
  { name: "presence_penalty", label: "Presence penalty", usual: 0, isSigned: true },
  { name: "frequency_penalty", label: "Frequency penalty", usual: 0, isSigned: true },
  { name: "seed", label: "Seed", usual: "random", isWhole: true },
];
const EXAMPLE_SCHEMA = `{
  "type": "object",
  "properties": {
    "answer": {"type": "string"},
    "sure": {"type": "boolean"}
  },
  "required": ["answer", "sure"]
}`;

const CHAT_TEMPERATURE = "0.7"; // at the API's default of 1, small models ramble

// Each mode has its own, because a completion's default of 16 is too few to read.
const maxTokens = {
  chat: recall("chat-max_tokens") ?? "",
  completion: recall("completion-max_tokens") ?? "128",
};
let shownMode = null;
let hasOwnTemperature = recall("temperature") !== null; // once the user has edited it, it stays in both modes

export function startSettings() {
  for (const { name, label, isSigned } of NUMBERS) {
    // Not type="number", which reports a typing error as a blank. A phone's number pad has no minus.
    const inputMode = isSigned ? "text" : "decimal";
    const input = element("input", { id: name, inputMode, autocomplete: "off" });
    byId("numbers").append(element("label", {}, label, input));
  }
  for (const field of controls()) field.value = recall(field.id) ?? "";
  byId("settings").oninput = (event) => onEdit(event.target);
  byId("schema-example").onclick = () => {
    Object.assign(byId("schema"), { value: EXAMPLE_SCHEMA, rows: 9 }).focus();
    onEdit(byId("schema"));
  };
  showSchemaHelp();
}

const controls = () => byId("settings").querySelectorAll("input, textarea");

function onEdit(field) {
  field.removeAttribute("aria-invalid");
  remember(field.id === "max_tokens" ? `${shownMode}-max_tokens` : field.id, field.value);
  if (field.id === "max_tokens") maxTokens[shownMode] = field.value;
  if (field.id === "temperature") hasOwnTemperature = true;
  if (field.id === "schema") showSchemaHelp();
}

function showSchemaHelp() {
  const text = byId("schema").value;
  byId("schema-example").hidden = Boolean(text); // so that it overwrites nothing
  let schema = null;
  try {
    schema = parseSchema(text);
  } catch {
    // It may be half typed. Sending it says what is wrong.
  }
  setNotice(byId("schema-hint"), schema ? schemaHint(schema) : "");
}

export function showSettings(mode, defaults) {
  shownMode = mode;
  byId("max_tokens").value = maxTokens[mode];
  if (!hasOwnTemperature) {
    byId("temperature").value = mode === "chat" && !("temperature" in defaults) ? CHAT_TEMPERATURE : "";
  }
  byId("system-section").hidden = mode !== "chat";
  for (const { name, usual } of NUMBERS) {
    // A default from a GGUF file is a 32-bit float, such as 0.699999988.
    byId(name).placeholder = name in defaults ? Number(Number(defaults[name]).toPrecision(6)) : usual;
  }
  if (mode === "completion") byId("max_tokens").placeholder = 16;
}

export const systemPrompt = () => byId("system").value.trim();

// Throws an error whose `param` is the field at fault, as the server's do.
export function readSettings(mode) {
  const fields = {};
  for (const number of NUMBERS) {
    const text = byId(number.name).value.trim();
    if (text) fields[number.name] = parseNumber(text, number);
  }
  const stops = byId("stop").value.split("\n").filter(Boolean);
  if (stops.length) fields.stop = stops.map((stop) => stop.replaceAll("\\n", "\n"));
  if (byId("schema").value.trim()) {
    const schema = parseSchema(byId("schema").value);
    fields.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  }
  if (!byId("shade").checked) return fields;
  if (mode === "chat") return { ...fields, logprobs: true, top_logprobs: ALTERNATIVES };
  return { ...fields, logprobs: ALTERNATIVES };
}

export function markInvalid(param) {
  const id = param?.startsWith("response_format") ? "schema" : param;
  for (const field of controls()) field.setAttribute("aria-invalid", field.id === id);
}

const invalid = (message, param) => Object.assign(new Error(message), { param });

function parseNumber(text, { name, label, isWhole }) {
  const number = Number(isWhole ? text : text.replace(",", ".")); // some number pads have only a comma
  if (isWhole ? Number.isSafeInteger(number) : Number.isFinite(number)) return number;
  throw invalid(`${label} must be ${isWhole ? "a whole number below 2^53" : "a number"}, or blank.`, name);
}

function parseSchema(text) {
  let schema;
  try {
    schema = parseAsTyped(text.trim());
  } catch (error) {
    throw invalid(`The schema is not valid JSON. ${error.message}`, "response_format");
  }
  if (schema instanceof Map) return schema;
  throw invalid('The schema must be a JSON object, such as {"type": "array"}.', "response_format");
}
