"""The fields of requests and what each takes, from /openapi.json."""

import json

from tests.released.survey.shapes import TYPES

BOUNDS = {
    "minimum": ">=",
    "exclusiveMinimum": ">",
    "maximum": "<=",
    "exclusiveMaximum": "<",
    "maxLength": "length <=",
    "maxItems": "length <=",
}


def survey(openapi):
    for route, schema in bodies(openapi):
        yield from (f"{route} {line}" for line in takes(schema, "", openapi))


def field_names(openapi):
    return {name for _, schema in bodies(openapi) for name in resolved(schema, openapi).get("properties", ())}


def bodies(openapi):
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            if "requestBody" in operation:
                yield (
                    f"{method.upper()} {path}",
                    operation["requestBody"]["content"]["application/json"]["schema"],
                )


def resolved(schema, openapi):
    if "$ref" not in schema:
        return schema
    return openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]] | schema


def takes(schema, path, openapi):
    """Yields lines such as `.top_p: number, >= 0, <= 1` and `.role: "user"`."""
    schema = resolved(schema, openapi)
    for branch in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from takes(branch, path, openapi)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values:
        yield from (f"{path}: {json.dumps(value)}" for value in values)
    elif path and schema.get("type", "null") != "null":  # null always means that a field is left out
        bounds = [f"{sign} {schema[key]:g}" for key, sign in BOUNDS.items() if key in schema]
        yield f"{path}: {', '.join([schema['type'], *bounds])}"
    for name, field in schema.get("properties", {}).items():
        if name not in schema.get("required", ()):
            yield f"{path}.{name} is optional"
        yield from takes(field, f"{path}.{name}", openapi)
    for key, step in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(key), dict):
            yield from takes(schema[key], path + step, openapi)


def is_widened(fact, facts):
    """Whether the field of a fact now takes more than it did: any string for some, or a wider range."""
    field, _, old = fact.partition(": ")
    now = (each.removeprefix(f"{field}: ") for each in facts if each.startswith(f"{field}: "))
    return any(includes(new, old) for new in now)


def includes(new, old):
    new_type, *new_bounds = new.split(", ")
    old_type, *old_bounds = old.split(", ")
    if old_type not in TYPES.values():  # one value
        value = json.loads(old)
        old_type = TYPES[type(value)]
        old_bounds = [f"length <= {len(value)}"] if old_type == "string" else [f">= {value}", f"<= {value}"]
    is_same_type = new_type == old_type or (new_type, old_type) == ("number", "integer")
    return is_same_type and all(any(implies(a, b) for a in old_bounds) for b in new_bounds)


def implies(old, new):
    old_sign, _, old_limit = old.rpartition(" ")
    new_sign, _, new_limit = new.rpartition(" ")
    if old_sign.rstrip("=") != new_sign.rstrip("="):
        return False
    if float(old_limit) == float(new_limit):
        return new_sign.startswith(old_sign)
    return (float(old_limit) < float(new_limit)) == ("<" in old_sign)
