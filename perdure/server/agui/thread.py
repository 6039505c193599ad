"""The messages that the client holds. AG-UI can take one back only by sending a snapshot of all the others."""

from collections.abc import Callable, Sequence

from ag_ui import core as ag

from perdure.types.events import Event


class Thread:
    def __init__(self, messages: Sequence[ag.Message]) -> None:
        self._messages = {message.id: message for message in messages}
        self._brought = set(self._messages)
        self._function = ag.FunctionCall(name="", arguments="")

    def make_room(self, event: Event) -> ag.MessagesSnapshotEvent | None:
        """A run that is sent again replays messages that the client has, whole or in part. It must drop those first."""
        id = event.message_id or event.parent_message_id
        if id not in self._brought:
            return None
        ids = list(self._messages)
        replayed = set(ids[ids.index(id) :])
        return self._withdraw(lambda message: message.id in replayed and message.role != "user")

    def discard(self, message_id: str) -> ag.MessagesSnapshotEvent:
        return self._withdraw(lambda message: message_id in (message.id, message.id.partition("-reasoning-")[0]))

    def note(self, event: Event) -> None:
        """Do with the event as the client does."""
        id, call_id = event.message_id or event.parent_message_id or "", event.tool_call_id or ""
        match event.type:
            case "TEXT_MESSAGE_START":
                self._messages.setdefault(id, ag.AssistantMessage(id=id, content=""))
            case "REASONING_MESSAGE_START":
                self._messages.setdefault(id, ag.ReasoningMessage(id=id, content=""))
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                message = self._messages.get(id)
                if isinstance(message, ag.AssistantMessage | ag.ReasoningMessage):
                    message.content = (message.content or "") + (event.delta or "")
            case "TOOL_CALL_START":
                self._function = ag.FunctionCall(name=event.tool_call_name or "", arguments="")
                caller = self._messages.setdefault(id, ag.AssistantMessage(id=id))
                if isinstance(caller, ag.AssistantMessage):
                    caller.tool_calls = [*(caller.tool_calls or []), ag.ToolCall(id=call_id, function=self._function)]
            case "TOOL_CALL_ARGS":
                self._function.arguments += event.delta or ""
            case "TOOL_CALL_RESULT":
                self._messages[id] = ag.ToolMessage(
                    id=id, tool_call_id=call_id, content=event.content or "", metadata=event.metadata
                )

    def _withdraw(self, wanted: Callable[[ag.Message], bool]) -> ag.MessagesSnapshotEvent:
        gone = [self._messages.pop(id) for id, message in list(self._messages.items()) if wanted(message)]
        self._brought -= {message.id for message in gone}
        thoughts = [message.id for message in gone if message.role == "reasoning"]
        if thoughts and not any(message.role == "reasoning" for message in self._messages.values()):
            # The client keeps all its reasoning unless the snapshot has some, so the first is emptied instead.
            self._messages[thoughts[0]] = ag.ReasoningMessage(id=thoughts[0], content="")
        return ag.MessagesSnapshotEvent(messages=list(self._messages.values()))
