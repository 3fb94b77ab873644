// JSON as it was typed. JSON.parse would put keys that look like numbers first, and round long numbers.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s,:"[\]{}]+/g;
const WIDTH = 80;

class TypedNumber {
  constructor(digits) {
    this.digits = digits;
  }
}

// Reads JSON, with a Map for each object. It throws as JSON.parse does.
export function parseAsTyped(text) {
  JSON.parse(text); // so that the tokens are known to be in order
  const tokens = text.match(TOKEN).values();
  const next = () => tokens.next().value;
  const read = (token) => {
    if (token === "[") {
      const items = [];
      for (let item = next(); item !== "]"; item = next()) items.push(read(item));
      return items;
    }
    if (token === "{") {
      const members = new Map();
      for (let key = next(); key !== "}"; key = next()) members.set(JSON.parse(key), read(next()));
      return members;
    }
    return /^[-\d]/.test(token) ? new TypedNumber(token) : JSON.parse(token);
  };
  return read(next());
}

// Writes JSON or, given Python's `words` for true, false and null, Python. With no `indent` it is one line.
// Otherwise a list or an object that is too wide has a line for each item, inside the `margin`.
export function literal(value, { words = {}, margin = "", indent = "" } = {}) {
  if (value instanceof TypedNumber) return value.digits;
  // Every escape that JSON.stringify writes means the same in Python. UTF-8 cannot hold half of a pair.
  if (typeof value === "string") return JSON.stringify(value.toWellFormed());
  if (value === null || typeof value !== "object") return words[value] ?? JSON.stringify(value);

  const inner = (item) => literal(item, { words, margin: margin + indent, indent });
  const member = ([key, item]) => `${literal(key)}: ${inner(item)}`;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Array.isArray(value)
    ? value.map(inner)
    : Array.from(value instanceof Map ? value : Object.entries(value), member);
  const line = open + items.join(", ") + close;
  if (!indent || (margin.length + line.length <= WIDTH && !line.includes("\n"))) return line;
  return `${open}\n${items.map((item) => margin + indent + item).join(",\n")}\n${margin}${close}`;
}
