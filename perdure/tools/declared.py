"""Tools that a turn's plan declares: a typed answer, a choice of agents to delegate to, and a front end's own."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue, TypeAdapter
from pydantic_core import from_json

from perdure.text import clean
from perdure.tools.base import Tool, ToolContext, Wait
from perdure.tools.builtin import LONGEST_TASK
from perdure.tools.function import mend, why_invalid
from perdure.types.agents import FINAL_ANSWER, AgentSpec
from perdure.types.messages import ToolResult, ToolSpec
from perdure.types.schemas import violation

_FENCED = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)


@dataclass(kw_only=True, eq=False)
class Declared(Tool):
    """Known by its schema alone. A call waits for whoever declared it to give the result."""

    read_only: bool = True

    def check(self, arguments: str) -> str | None:
        problem = violation(self.spec.parameters, json.loads(self.completed(arguments)))
        return problem and f"Wrong arguments: {problem}."

    def completed(self, arguments: str) -> str:
        is_wrong = violation(self.spec.parameters, json.loads(arguments))
        return mend(arguments, self.spec.parameters) if is_wrong else arguments

    @staticmethod
    def prompt(name: str) -> str:
        return f"The caller is to run its tool {name}."

    async def _call(self, arguments: str, context: ToolContext) -> ToolResult:
        raise Wait(self.prompt(self.name), from_user=True)


@dataclass(frozen=True)
class Output:
    """Checks a typed answer: by the agent's own type where there is one, and otherwise by the schema."""

    schema: dict[str, JsonValue]
    adapter: TypeAdapter[Any] | None = None

    @property
    def spec(self) -> ToolSpec:
        description = "Give your answer by calling this, once the work is done. It ends your turn."
        if self._is_object:
            return ToolSpec(name=FINAL_ANSWER, description=description, parameters=self.schema)
        value = {"$id": "answer", **self.schema}  # with an id, its references still start from it
        parameters = {"type": "object", "properties": {"value": value}, "required": ["value"]}
        return ToolSpec.model_validate({"name": FINAL_ANSWER, "description": description, "parameters": parameters})

    def from_call(self, arguments: str) -> str:
        """The answer as JSON. Raises ValueError with what the model must mend."""
        try:
            return self._valid(self._unwrapped(arguments))
        except ValueError:
            definitions = {name: self.schema[name] for name in ("$defs", "definitions") if name in self.schema}
            return self._valid(self._unwrapped(mend(arguments, self.spec.parameters | definitions)))

    def from_text(self, text: str) -> str:
        """A model that writes the right JSON instead of calling the tool is not asked again."""
        fenced = _FENCED.fullmatch(text)
        try:
            value = from_json(fenced[1] if fenced else text, allow_inf_nan=False)
        except ValueError:
            raise ValueError("it is not JSON") from None
        return self._valid(value)

    @property
    def _is_object(self) -> bool:
        """Providers want a plain object at the top of a tool's schema."""
        is_compound = self.schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum"}
        return self.schema.get("type") == "object" and not is_compound

    def _unwrapped(self, arguments: str) -> Any:
        given = json.loads(arguments)
        is_bare = given and "value" not in given and self.schema.get("type", "object") == "object"
        if self._is_object or is_bare:  # the fields of a union's member or a recursive type need no wrapper
            return given
        if "value" not in given:
            raise ValueError("value: Field required")
        return given["value"]

    def _valid(self, value: Any) -> str:
        text = clean(json.dumps(value, ensure_ascii=False))
        if self.adapter is None:
            if problem := violation(self.schema, value):
                raise ValueError(problem)
            return text
        try:
            parsed = self.adapter.validate_json(text)
        except Exception as error:
            raise ValueError(why_invalid(error)) from None
        # As the type writes it, with its defaults, if that reads back the same. A validator may keep changing a value.
        with suppress(ValueError):
            written = self.adapter.dump_json(parsed, by_alias=True, round_trip=True, warnings=False).decode()
            return written if self.adapter.validate_json(written) == parsed else text
        return text


def delegate_among(agents: dict[str, AgentSpec]) -> ToolSpec:
    listed = "".join(f"\n- {name}" + f": {each.description}" * bool(each.description) for name, each in agents.items())
    task = {"type": "string", "pattern": r"\S", "maxLength": LONGEST_TASK}
    parameters = {
        "type": "object",
        "properties": {"agent": {"type": "string", "enum": list(agents)}, "task": task},
        "required": ["task"] if len(agents) == 1 else ["agent", "task"],
    }
    description = f"Give a task to another agent, and get its answer. It sees only this text. The agents:{listed}"
    return ToolSpec.model_validate({"name": "delegate", "description": description, "parameters": parameters})
