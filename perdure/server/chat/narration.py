"""A turn as plain text. This protocol can neither withdraw text nor ask a question."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from perdure.client import Client
from perdure.types.turns import Turn


async def paragraphs(client: Client, turn_id: str) -> AsyncGenerator[str]:
    """Each step's text once no retry can withdraw it, and a note wherever the turn waits or ends early."""
    unsent: dict[str | None, list[str]] = {}

    def finished() -> str:
        text = "".join(delta for deltas in unsent.values() for delta in deltas)
        unsent.clear()
        return text

    async with aclosing(client.events(turn_id)) as events:
        async for event in events:
            value, text = event.value or {}, ""
            match event.kind:
                case "TEXT_MESSAGE_CONTENT":
                    unsent.setdefault(event.message_id, []).append(event.delta or "")
                case "message_discarded":
                    unsent.pop(str(value["messageId"]), None)
                case "TOOL_CALL_START" | "steered" | "stream_draining":
                    text = finished()
                case "approval_requested":
                    command = f"perdure turns approve {turn_id} {value['id']}"
                    text = f"[Waiting for the approval of `{value['tool']}`. To give it: `{command}`]"
                case "question_asked":
                    text = f"[{value['prompt']} To answer: `perdure turns answer {turn_id} {value['key']} VALUE`]"
                case "final_response" if (await client.turn(turn_id)).output is not None:
                    unsent.clear()
                    text = str(value["text"])
                case "paused":
                    text = f"[Paused ({value['reason']}). To go on: `perdure turns resume {turn_id}`]"
                case "RUN_FINISHED":
                    turn = await client.turn(turn_id)
                    text = {"stopped": "[Stopped.]", "limit": f"[{turn.error}]"}.get(turn.end_reason or "", "")
            if text.strip():
                yield text


async def whole(client: Client, turn_id: str) -> tuple[Turn, str]:
    """The ended turn and its answer. With no answer, what it said on the way."""
    turn = await client.result(turn_id)
    return turn, turn.answer or "\n\n".join([each async for each in paragraphs(client, turn_id)])


def failure(turn: Turn) -> str | None:
    if turn.end_reason in ("failed", "no_output"):
        return f"Turn {turn.id!r} failed: {turn.error}"
    return None
