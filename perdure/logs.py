"""Log lines that carry the ids of their turn and conversation, as text or as JSON, and no secrets."""

import json
import logging
import re
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from perdure.settings import Settings
from perdure.text import redact

_ids: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("perdure_ids", default=())


def bind(**ids: str) -> None:
    """Add ids to what the current task logs from here on."""
    _ids.set((*_ids.get(), *ids.items()))


def configure(settings: Settings, level: int = logging.INFO) -> None:
    """Send the process's logs to stderr. For commands: a program that imports perdure keeps its own set-up."""
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(_Formatter(settings))
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("perdure").setLevel(level)
    # The core warns of things that are routine here, such as an activity that outlives its stopped turn.
    logging.getLogger("temporalio.core").setLevel(logging.ERROR)


class _Stderr:
    """Whatever `sys.stderr` now is: a live display or a prompt replaces it, in order to print above itself."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


class _Formatter(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message, ids = redact(super().format(record), self._settings.secrets), dict(_ids.get())
        if self._settings.log_format == "json":
            return json.dumps(
                {"time": time, "level": record.levelname, "logger": record.name, "message": message, **ids}
            )
        line = " ".join([time, record.levelname, message, *(f"{name}={id}" for name, id in ids.items())])
        return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", line).replace("\n", "\n    ")
