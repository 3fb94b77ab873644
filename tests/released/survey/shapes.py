"""The fields of a JSON value, with their types."""

import json

TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Programs branch on these fields' values.
CONSTANTS = {"object", "type", "role", "finish_reason", "status", "reason", "code", "param", "level"}
# An error that has null here may come to say more.
MAY_BE_FILLED = {"code", "param"}
# These objects' keys are data, such as tokens or a schema's words.
MAPS = ("top_logprobs[]", "metadata", "parameters", "schema")


def shape(value, path=""):
    """Yields lines such as `.choices[].index: integer`."""
    field = path.rpartition(".")[2]
    if field in MAY_BE_FILLED:
        yield f"{path} exists"
    if isinstance(value, str) and field in CONSTANTS:
        yield f"{path}: {json.dumps(value)}"
    elif value is not None or field not in MAY_BE_FILLED:
        yield f"{path or '.'}: {TYPES[type(value)]}"
    if isinstance(value, list):
        for item in value:
            kind = item.get("type", "") if isinstance(item, dict) else ""
            yield from shape(item, f"{path}[{kind}]")
    elif isinstance(value, dict):
        is_map = path.endswith(MAPS) and "logprob" not in value
        for key, item in value.items():
            yield from shape(item, f"{path}.{'*' if is_map else key}")
