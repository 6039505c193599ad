"""The `tool` decorator: a typed function's signature is its schema, and its docstring its description.

Arguments that are nearly right are mended where the schema leaves one meaning, which spares the model a step.
"""

import functools
import inspect
import json
import math
import re
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints, overload

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, to_json

from perdure.attachments import Attachment, tool_result
from perdure.errors import explain
from perdure.text import clean, cut
from perdure.threads import in_thread
from perdure.tools.base import (
    BUILT_IN,
    DEFAULT_TIMEOUT,
    Approval,
    ApprovalRule,
    Tool,
    ToolContext,
    Traits,
    TransientError,
    Wait,
    describe,
    is_transient,
)
from perdure.types.messages import ToolResult, ToolSpec

_P = ParamSpec("_P")
_R = TypeVar("_R")

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@overload
def tool(function: Callable[_P, _R], /) -> "FunctionTool[_P, _R]": ...


@overload
def tool(
    *,
    name: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    approval: Approval | ApprovalRule | None = None,
    approval_timeout: float | None = None,
) -> Callable[[Callable[_P, _R]], "FunctionTool[_P, _R]"]: ...


def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a typed function, sync or async, into a tool. It can still be called as a function.

    Write `@tool`, or `@tool(...)` with these options:

    - `read_only`, `idempotent`: the call runs again after a crash, a `TransientError`, a timeout or a lost connection,
      up to five attempts in all. Any other tool is taken to have side effects, and never runs twice for one call.
    - `timeout`: 300 seconds by default. Past it, a call with side effects has an unknown outcome.
    - `approval`: `auto`, `ask` or `operator`, or a function of the validated arguments and the context that gives one.
      The function may be async. If it fails, the call does not run.
    - `approval_timeout`: past this many seconds the call does not run, and the model is told that nobody answered.
    - `name`: the default is the function's. `sleep` and `delegate` are reserved.

    Arguments that can mean only one thing are taken, such as `"a"` for a list or `404` for a string. Other wrong
    arguments and exceptions go back to the model as errors. A `str` result goes to it as it is, and anything else as
    JSON. To show it an image or a PDF, return `Attachment(data=...)`, `Attachment.read(path)`, or a list of texts and
    up to 10 of those. A result is cut in the middle past 30,000 characters, and `read_file` can read the rest.

    Each call of a sync tool has its own thread. An async tool shares the worker's loop, so it must not block. What a
    tool prints stays with its worker; `context.progress` reaches the user.
    """
    return functools.partial(FunctionTool, **options) if function is None else FunctionTool(function, **options)


class FunctionTool(Tool, Generic[_P, _R]):
    shows_defaults = True
    """Whether an approver sees the arguments that the model left to their defaults."""

    def __init__(self, function: Callable[_P, _R], *, name: str | None = None, **options: Any) -> None:
        if not callable(function):
            raise TypeError(f"@tool takes its options by keyword, as in @tool(name={function!r}).")
        name = name or function.__name__
        if not re.fullmatch("[A-Za-z0-9_-]{1,64}", name):
            raise ValueError(f"{name!r} cannot name a tool. Give name= up to 64 ASCII letters, digits, _ or -.")
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., _R] = function
        try:
            self._arguments, self._context_names = _read_signature(function, name)
            schema = self._arguments.model_json_schema(schema_generator=_CompactSchema)
        except PydanticUserError as error:
            # The rest of pydantic's text is advice for a model class, which the user does not have.
            cause = error.message.partition(". ")[0]
            raise TypeError(
                f"The model gives the arguments of {name} as JSON, so use plain types, dataclasses or pydantic models. "
                f"{cause}."
            ) from None
        del schema["additionalProperties"]
        spec = ToolSpec(name=name, description=inspect.getdoc(function) or "", parameters=schema)
        super().__init__(spec=spec, **options)
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"The timeout of {name} must be a positive number of seconds.")
        if self.approval not in (None, *get_args(Approval)) and not callable(self.approval):
            raise ValueError(
                f"The approval of {name} must be 'auto', 'ask' or 'operator', or a function that gives one."
            )
        if self.approval_timeout is not None and not 0 < self.approval_timeout <= 10**9:
            raise ValueError(f"The approval_timeout of {name} must be a positive number of seconds.")

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self._function(*args, **kwargs)

    def check(self, arguments: str) -> str | None:
        try:
            self._parse(arguments)
        except Exception as error:
            names = ", ".join(_parameter(field) for field in self._arguments.model_fields) or "no arguments"
            return f"Wrong arguments: {why_invalid(error)}. {self.name} takes: {names}."
        return None

    def completed(self, arguments: str) -> str:
        """Give the arguments as validators write them, if that reads back the same. One may keep changing a value."""
        parsed, taken = self._parse(arguments)
        with suppress(Exception):
            shown = None if self.shows_defaults else parsed.model_fields_set
            written = parsed.model_dump_json(by_alias=True, include=shown, round_trip=True, warnings=False)
            if list(self._parse(written)[0]) == list(parsed):
                return written if json.loads(written) != json.loads(taken) else taken
        return super().completed(taken) if self.shows_defaults else taken

    def validated(self, arguments: str) -> dict[str, Any]:
        return {_parameter(field): value for field, value in self._parse(arguments)[0]}

    def _parse(self, arguments: str) -> tuple[BaseModel, str]:
        """The arguments, and the text that they were read from."""
        try:
            return self._arguments.model_validate_json(arguments.strip() or "{}"), arguments.strip() or "{}"
        except ValidationError:
            if (mended := mend(arguments, self.spec.parameters)) == arguments:
                raise
            return self._arguments.model_validate_json(mended), mended

    async def _call(self, arguments: str, context: ToolContext) -> ToolResult:
        call = functools.partial(
            self._function, **self.validated(arguments), **dict.fromkeys(self._context_names, context)
        )

        def on_late(outcome: Future[_R]) -> None:
            error = outcome.exception()
            if isinstance(error, Wait):  # it has begun something, so the outcome stays unknown until the answer comes
                return
            result = self.failed_with(error, clean(describe(error))) if error else _as_result(outcome.result())
            context.on_late(self._presentable(result, context))

        value: object = call() if inspect.iscoroutinefunction(self._function) else await in_thread(call, on_late)
        value = await value if inspect.isawaitable(value) else value
        return await in_thread(lambda: _as_result(value)) if _attachments(value) else _as_result(value)


def built_in(traits: Traits) -> Callable[[FunctionTool[_P, _R]], FunctionTool[_P, _R]]:
    """Enter a tool among the built-in ones."""

    def enter(made: FunctionTool[_P, _R]) -> FunctionTool[_P, _R]:
        made.traits = traits
        made.shows_defaults = False  # each default is the plain way, and an approver should read only what matters
        BUILT_IN[made.name] = made
        return made

    return enter


def why_invalid(error: Exception) -> str:
    """Say why a validation failed. A user's validator may raise anything, and a network's error is tried again."""
    if is_transient(error):
        raise TransientError(describe(error)) from None
    return cut(explain(error) if isinstance(error, ValidationError) else describe(error), 2000)


def _as_result(value: object) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    if files := _attachments(value):
        parts = value if isinstance(value, list | tuple) else ()
        return tool_result("\n".join(_as_text(each) for each in parts if not isinstance(each, Attachment)), files)
    return ToolResult.model_construct(content=_as_text(value))


def _attachments(value: object) -> list[Attachment]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Attachment)]


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        return to_json(value, fallback=str).decode()
    except ValueError:
        # The tool has done its work. Calling that an error would invite the model to do it again.
        return repr(value)


# Fields are prefixed, so that a parameter may have a name that pydantic keeps for itself, such as `json` or `_id`.
_PREFIX = "parameter "


def _parameter(field: str) -> str:
    return field.removeprefix(_PREFIX)


def _read_signature(function: Callable[..., object], name: str) -> tuple[type[BaseModel], list[str]]:
    """A model of the arguments that the model gives, and the names of the parameters that take the context."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"The tool {name} must return its result, not yield it. Report progress through ToolContext.")
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    context_names = []
    for each in inspect.signature(function).parameters.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) or each.name not in hints:
            raise TypeError(f"The parameter {each.name!r} of the tool {name} must have a type and be passable by name.")
        if _is_context(hints[each.name]):
            context_names.append(each.name)
        else:
            default = ... if each.default is each.empty else each.default
            fields[_PREFIX + each.name] = (Annotated[hints[each.name], Field(alias=each.name)], default)
    return create_model(name, __config__=ConfigDict(extra="forbid"), **fields), context_names


def _is_context(hint: object) -> bool:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    return any((get_origin(each) or each) is ToolContext for each in options)


class _CompactSchema(GenerateJsonSchema):
    """Makes schemas without what tells the model nothing, since every request carries every schema."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return {key: value for key, value in super().model_schema(schema).items() if key != "title"}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        inner = schema["schema"]
        if inner["type"] == "nullable" and schema.get("default", ...) is None:
            return self.generate_inner(inner["schema"])
        return super().default_schema(schema)

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        for definition in value.get("$defs", {}).values():
            definition.pop("title", None)
        return super().sort(value, parent_key)


def mend(arguments: str, schema: dict[str, Any]) -> str:
    """Mend arguments: take JSON out of strings, put lone items in lists, and leave out null optional fields."""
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
