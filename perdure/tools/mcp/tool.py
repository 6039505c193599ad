"""An MCP server's tool: the check of its arguments, and its result as the model is told it."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mcp import types

from perdure.attachments import Attachment, tool_result
from perdure.text import clean, redact
from perdure.tools.base import CHECK_FIRST, Tool, ToolContext, TransientError
from perdure.tools.function import mend
from perdure.types.messages import ToolResult
from perdure.types.schemas import violation


class Unanswered(Exception):
    """The call may have reached the server, and no result came back."""


@dataclass(kw_only=True, eq=False)
class McpTool(Tool):
    call: Callable[[dict[str, Any], ToolContext], Awaitable[ToolResult]]

    def check(self, arguments: str) -> str | None:
        return self._problem(self._mended(arguments))

    def _mended(self, arguments: str) -> str:
        return mend(arguments, self.spec.parameters) if self._problem(arguments) else arguments

    def _problem(self, arguments: str) -> str | None:
        try:
            parsed = json.loads(arguments.strip() or "{}")
            # What cannot be sent, such as a lone surrogate, would take the connection down with it.
            json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError) as error:
            return f"Wrong arguments: invalid JSON: {error}."
        if not isinstance(parsed, dict):
            return "Wrong arguments: give a JSON object."
        schema = self.spec.parameters
        # Unknown arguments are wrong, unless the schema lists none, or may be naming more in one of its parts.
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if"}:
            schema = {"additionalProperties": False, **schema}
        problem = violation(schema, parsed)
        return problem and f"Wrong arguments: {problem}."

    async def _call(self, arguments: str, context: ToolContext) -> ToolResult:
        arguments = self._mended(arguments)
        try:
            return await self.call(json.loads(arguments.strip() or "{}"), context)
        except Unanswered as error:
            if self.repeatable:
                raise TransientError(str(error)) from None
            return ToolResult(content=f"{error} {CHECK_FIRST}", outcome="unknown")


async def as_told(result: types.CallToolResult, secrets: list[str]) -> ToolResult:
    parts = [_attachment(block) or _as_text(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str) and part]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    told = ToolResult(content=clean("\n".join(texts)))
    if files := [part for part in parts if isinstance(part, Attachment)]:
        told = await asyncio.to_thread(tool_result, told.content, files)
    outcome = "error" if result.is_error else "ok"
    return told.model_copy(update={"content": redact(told.content, secrets), "outcome": outcome})


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Whether the text says the same. The official SDK wraps what is not an object in `result`, and splits a list."""
    values = [_parsed(text) for text in texts]
    readings = [texts, values, *texts, *values] if texts else []
    return any(structured in (each, {"result": each}) for each in readings)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _attachment(block: types.ContentBlock) -> Attachment | None:
    match block:
        case types.ImageContent(data=data) | types.EmbeddedResource(resource=types.BlobResourceContents(blob=data)):
            with suppress(ValueError):
                return Attachment.model_validate({"data": data})
    return None


def _as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"{block.name}: {block.uri}"
        case _:
            return f"[{block.type} content, which cannot be shown as text]"
