"""JSON Schemas that come from callers."""

import json
from contextlib import suppress
from typing import Any

from pydantic import JsonValue

from perdure.text import cut

MAX_SCHEMA_BYTES = 64 * 1024


def checked(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Raises ValueError unless values can be checked against it."""
    import jsonschema
    import referencing.jsonschema

    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError("is over the limit of 64 KiB")
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
        root = referencing.jsonschema.DRAFT202012.create_resource(schema)
        resolver, parts = referencing.Registry().resolver_with_root(root), [root]
        for part in parts:
            parts += part.subresources()
            if isinstance(part.contents, dict) and "$ref" in part.contents:
                resolver.lookup(part.contents["$ref"])
    except jsonschema.SchemaError as error:
        raise ValueError(f"is not a JSON Schema: {error.json_path}: {cut(error.message, 200)}") from None
    except referencing.exceptions.Unresolvable:
        raise ValueError("has a $ref that leads nowhere inside it") from None
    return schema


def violation(schema: dict[str, JsonValue], value: Any) -> str | None:
    """How `value` breaks the schema, if it does. A schema that is broken itself says nothing."""
    import jsonschema
    import referencing

    with suppress(Exception):
        # With a registry of its own, a validator does not fetch the URLs that a schema refers to.
        validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
        errors = [jsonschema.exceptions.best_match([each]) for each in list(validator.iter_errors(value))[:10]]
        return "; ".join(f"{each.json_path}: {cut(each.message, 300)}" for each in errors) or None
    return None
