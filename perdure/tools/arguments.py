"""Arguments that are nearly right. Where the schema leaves one meaning, the model is spared a step."""

import json
from contextlib import suppress
from typing import Any

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def mend(arguments: str, schema: dict[str, Any]) -> str:
    """`arguments` with JSON taken out of strings, lone items put in lists, and null optional fields left out."""
    # An MCP server's schema may be broken in any way, and then says nothing about the arguments.
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        if isinstance(given := json.loads(arguments), dict):
            return json.dumps(_mend(given, schema, schema))
    return arguments


def _mend(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    options = _options(schema, root)
    if value is None or "any" in options:
        return value
    if _type(value) not in options:
        value = _convert(value, options)
    chosen = options.get(_type(value), {})
    if isinstance(value, list):
        return [_mend(item, chosen.get("items"), root) for item in value]
    if isinstance(value, dict):
        fields, others = chosen.get("properties", {}), chosen.get("additionalProperties")
        return {
            name: _mend(item, fields.get(name, others), root)
            for name, item in value.items()
            if item is not None or _options(fields.get(name), root).keys() & {"null", "any"}
        }
    return value


def _convert(value: Any, options: dict[str, Any]) -> Any:
    if isinstance(value, str):
        try:
            inner = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            inner = value
        if _type(inner) in options:
            return inner
        if value.lstrip().startswith(("[", "{")):
            return value  # JSON that is broken or of another type, and not one item
    if type(value) is int and "string" in options:
        return str(value)
    return [value] if "array" in options and value != "" else value


def _options(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The schema for each type that is allowed."""
    if not isinstance(schema, dict):
        return {"any": {}}
    if "$ref" in schema:
        target = root
        for part in schema["$ref"].split("/")[1:]:
            target = target[part]
        return _options(target, root)
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        options: dict[str, Any] = {}
        for branch in branches:
            # Of two shapes for one type, there is no telling which was meant.
            options |= {kind: {} if kind in options else each for kind, each in _options(branch, root).items()}
        return options
    kinds = schema.get("type", "any")
    kinds = [kinds] if isinstance(kinds, str) else kinds
    return dict.fromkeys([*kinds, *["integer"] * ("number" in kinds)], schema)


def _type(value: Any) -> str:
    return _TYPES.get(type(value), "null")
