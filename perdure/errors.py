"""What perdure raises at its callers. The text of each error names the cause and the fix."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic import ValidationError

from perdure.text import clean

if TYPE_CHECKING:
    from perdure.types.snapshots import FilePlan
    from perdure.types.tenants import Reach
    from perdure.types.turns import Turn

TOO_LARGE = "is over the limit of"


class PerdureError(Exception):
    """The base of every error that perdure raises on purpose.

    `for_operator` is the part of its text that names a command, a setting or anything else of the deployment.
    """

    def __init__(self, message: str, *, for_operator: str = "") -> None:
        super().__init__(f"{message} {for_operator}" if for_operator else message)
        self._for_anyone = message

    def seen_by(self, reach: "Reach") -> str:
        """Return the text for that caller. An end user is told nothing of the deployment."""
        if reach.user is None:
            return str(self)
        if isinstance(self, Unavailable | SettingsError | QueueFull):
            return "The service cannot take this now. Try again later."
        return self._for_anyone


class SettingsError(PerdureError):
    """A setting, a settings file or a tool module is wrong."""


class InvalidRequest(PerdureError):
    """An argument is wrong."""


class TooLarge(InvalidRequest):
    """An argument is past a stated limit."""


class NotFound(PerdureError):
    """There is no such turn, conversation or approval."""


class Forbidden(PerdureError):
    """This caller may not do that."""


class Conflict(PerdureError):
    """The turn or conversation is not in a state that allows this."""


class FileConflict(Conflict):
    """An undo or an apply would destroy a change to these `paths`. `hunks` has the lines that clash in the first 20."""

    def __init__(self, what: str, paths: Iterable[str], hunks: Mapping[str, str] | None = None) -> None:
        self.paths = sorted(map(clean, paths))
        self.hunks = {clean(path): clean(text) for path, text in sorted((hunks or {}).items())[:20] if text}
        more = f" and {len(self.paths) - 20:,} more" * (len(self.paths) > 20)
        self.named = ", ".join(self.paths[:20]) + more
        super().__init__(f"{what}: {self.named}.")


class ConsentNeeded(Conflict):
    """Nothing was changed, because the caller has not agreed to this `plan`."""

    def __init__(self, why: str, plan: "FilePlan") -> None:
        super().__init__(f"Nothing was changed, because {why}. Read the plan, and agree with plan={plan.id!r}.")
        self.plan = plan


class QueueFull(PerdureError):
    """Too many turns are waiting, or a tenant's budget is used up. Nothing was stored."""

    def __init__(self, message: str, retry_after: float = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """Seconds until it is worth trying again."""


class NotCompleted(PerdureError):
    """The turn was stopped, failed or reached a limit. Its work is kept, and `Client.retry` can carry it on."""

    def __init__(self, turn: "Turn") -> None:
        super().__init__(f"Turn {turn.id!r} ended as {turn.end_reason}. {turn.error or ''}".strip())
        self.turn = turn


class Unavailable(PerdureError):
    """Temporal, the store or an embedded part cannot be reached."""


def explain(error: ValidationError) -> str:
    """One line that names each wrong field, without the values: they may be huge or secret."""
    problems = (
        f"{'.'.join(map(str, each['loc']))}: {each['msg'].removeprefix('Value error, ')}".removeprefix(": ")
        for each in error.errors()[:10]
    )
    return "; ".join(problems)


@contextmanager
def checking(prefix: str = "") -> Iterator[None]:
    """Turn what is wrong with a caller's arguments into perdure's own errors."""
    try:
        yield
    except ValidationError as error:
        problem = f"{prefix}{explain(error)}."
        raise (TooLarge if TOO_LARGE in problem else InvalidRequest)(problem) from None
