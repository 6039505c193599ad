"""Commands that go on after their call, such as a server. Any process on their machine can list and stop them."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from perdure.errors import NotFound
from perdure.settings import Settings
from perdure.text import clean, cut, digest, redact
from perdure.tools import commands
from perdure.tools.base import ToolContext
from perdure.tools.output import calls_folder
from perdure.types.turns import Command

_STOP_SECONDS = 5


class _Record(BaseModel, frozen=True):
    key: str
    turn_id: str
    conversation_id: str
    command: str
    started_at: float

    @property
    def id(self) -> str:
        return digest(self.key)[:8]


def record(command: str, context: ToolContext) -> Command:
    """Comes before the command starts, so that none can run unlisted."""
    settings, key = context.settings, context.idempotency_key
    entry = _Record(
        key=key,
        turn_id=context.stored(context.turn_id),
        conversation_id=context.stored(context.conversation_id),
        command=cut(redact(clean(command), settings.secrets), 2000),
        started_at=time.time(),
    )
    path = commands.records_folder(settings) / key
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(entry.model_dump_json(), encoding="utf-8")
    return _view(settings, entry)


def list_commands(settings: Settings, *turn_ids: str) -> dict[str, list[Command]]:
    """Each turn's background commands on this machine, oldest first."""
    records = _records(settings)
    return {id: [_view(settings, entry) for entry in records if entry.turn_id == id] for id in turn_ids}


def stop_command(settings: Settings, turn_id: str, id: str) -> Command:
    """End the command's process group, and wait for that. One that has ended is left as it is."""
    found = [entry for entry in _records(settings) if (entry.turn_id, entry.id) == (turn_id, id)]
    if not found:
        known = ", ".join(each.id for each in list_commands(settings, turn_id)[turn_id]) or "none"
        raise NotFound(f"Turn {turn_id!r} has no background command {id[:100]!r} on this machine. It has: {known}.")
    return _stop(settings, found)[0]


def stop_commands(settings: Settings, turn_id: str) -> list[Command]:
    """For a turn that was stopped. After any other ending, its commands go on."""
    return _stop(settings, [entry for entry in _records(settings) if entry.turn_id == turn_id])


def turns_by_command(settings: Settings, conversation_id: str) -> dict[str, str]:
    """The id of each of a conversation's background commands, and that of the turn which started it."""
    return {entry.id: entry.turn_id for entry in _records(settings) if entry.conversation_id == conversation_id}


def read_log(settings: Settings, path: Path) -> str | None:
    """The output so far, and how the command stands. None unless `path` is a command's log."""
    if path.name != "log" or path.parent.parent != calls_folder(settings):
        return None
    result = commands.salvage(settings, path.parent.name, whole=True)
    if result is None or result.outcome == "error":
        return result.content if result else None
    if commands.is_running(path.parent):
        return commands.with_note(result.content, "Still running.")
    return commands.with_note(result.content, "Exit code 0." if result.outcome == "ok" else "Stopped.")


def _records(settings: Settings) -> list[_Record]:
    found = []
    for path in commands.records_folder(settings).glob("*"):
        with suppress(OSError, ValueError):  # It is being written, or deleted.
            found.append(_Record.model_validate_json(path.read_bytes()))
    return sorted(found, key=lambda entry: entry.started_at)


def _view(settings: Settings, entry: _Record) -> Command:
    folder = calls_folder(settings) / entry.key
    return Command(id=entry.id, command=entry.command, log=str(folder / "log"), running=commands.is_running(folder))


def _stop(settings: Settings, entries: list[_Record]) -> list[Command]:
    folders = [calls_folder(settings) / entry.key for entry in entries]
    for folder in folders:
        (folder / "wanted").unlink(missing_ok=True)
    deadline = time.monotonic() + _STOP_SECONDS
    while any(map(commands.is_running, folders)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return [_view(settings, entry) for entry in entries]
