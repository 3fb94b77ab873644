// Finds what is valid in a JSON schema but cannot be what its writer meant. The server refuses the rest.

const words = (text) => text.trim().split(/\s+/);

// A schema with none of these lets through values of every type.
const DECIDING = words("type enum const $ref anyOf oneOf allOf not");
const HOLD_SCHEMAS = words("items prefixItems additionalProperties anyOf oneOf allOf");
const HOLD_BY_NAME = words("properties patternProperties $defs definitions");
const FOR_ONE_TYPE = words(`
  properties patternProperties additionalProperties unevaluatedProperties propertyNames required
  minProperties maxProperties dependencies dependentRequired dependentSchemas
  items prefixItems additionalItems unevaluatedItems contains minContains maxContains minItems maxItems
  uniqueItems pattern format minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
`);
const OTHERS = words(`
  title description default examples deprecated readOnly writeOnly definitions discriminator
  contentEncoding contentMediaType contentSchema if then else
`);
const KEYWORDS = new Set([...DECIDING, ...FOR_ONE_TYPE, ...OTHERS]);
const MOST_NAMED = 3;

// `schema` is a Map, as parseAsTyped gives. Returns "" if there is nothing to say.
export function schemaHint(schema) {
  const has = (keywords) => keywords.some((keyword) => schema.has(keyword));
  if (has(["schema", "json_schema"]) && !has(FOR_ONE_TYPE)) {
    return 'This constrains nothing. Give only what is inside "schema".';
  }
  if (!has(DECIDING)) {
    if (has(FOR_ONE_TYPE)) return 'With no "type", a reply of any other type also fits. Add one.';
    return (
      "This constrains nothing, so any JSON fits. A schema is not an example of the reply: " +
      'it describes one, with "type" and "properties".'
    );
  }
  const unknown = [...new Set(unknownKeys(schema))].slice(0, MOST_NAMED).map((key) => JSON.stringify(key));
  if (!unknown.length) return "";
  if (unknown.length === 1) return `${unknown[0]} is not a keyword of JSON Schema, so it constrains nothing.`;
  return `${unknown.join(", ")} are not keywords of JSON Schema, so they constrain nothing.`;
}

function* unknownKeys(schema) {
  if (Array.isArray(schema)) for (const each of schema) yield* unknownKeys(each);
  if (!(schema instanceof Map)) return;
  for (const [key, value] of schema) {
    if (HOLD_SCHEMAS.includes(key)) yield* unknownKeys(value);
    else if (HOLD_BY_NAME.includes(key)) yield* unknownKeys(value instanceof Map && [...value.values()]);
    else if (!KEYWORDS.has(key) && !/^(\$|x-)/.test(key)) yield key;
  }
}
