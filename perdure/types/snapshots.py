"""What a turn did to the files."""

from typing import Literal

from pydantic import BaseModel

from perdure.types.messages import Documented

MAX_PATCH_BYTES = 256 * 1024
MAX_PATCHES_BYTES = 4 * 1024 * 1024

Omission = Literal["ignored", "private", "too_large", "special", "unreadable", "repository"]
"""Snapshots hold each by its position, so a new one goes last."""

Action = Literal["undo", "redo", "apply", "retry"]


class Checkout(BaseModel, frozen=True):
    """Where a repository's HEAD is."""

    branch: str
    """Empty if HEAD is detached."""
    commit: str

    def __str__(self) -> str:
        return f"{self.branch or 'a detached HEAD'} at {self.commit[:8] or 'no commit'}"


class Base(BaseModel, frozen=True):
    """What a private copy began with. It has only a snapshot if the workspace lent it no history."""

    snapshot: str
    branch: str = ""
    commit: str = ""
    tree: str = ""
    """The files as git would have committed them, with the user's uncommitted changes."""
    refs: str | None = None
    """Names the increment that has its branches."""


class Isolation(Documented, frozen=True):
    """The private copy in which a turn's conversation works, as it stands now."""

    base: Checkout | None
    """Where the workspace's HEAD was at the launch. None if the copy does not have the workspace's history."""
    path: str | None
    """Its folder, if this home has it."""
    files: int
    """How many it has changed."""
    commits: int
    applied: bool
    """Whether all its work so far has been applied, or taken as a branch."""
    branch: str | None
    """The branch that was last made of it."""
    discarded: bool

    @property
    def awaits_review(self) -> bool:
        return bool(self.files or self.commits) and not (self.applied or self.discarded)


class Span(BaseModel, frozen=True):
    """The snapshots around one call, in its receipt."""

    before: str | None = None
    after: str | None = None
    path: str | None = None
    """Set for a file tool, which can change nothing else."""
    gap: str | None = None
    """Why one of them is missing."""
    others: tuple[str, ...] = ()
    """Files that were written once its command had ended, and before a worker came to take the second snapshot."""
    at: float | None = None
    """When the first was begun. Older releases recorded neither this nor what follows."""
    inventory_before: str | None = None
    inventory_after: str | None = None
    """Trees that name each left-out file, with a mark of its version."""
    checkout_before: Checkout | None = None
    checkout_after: Checkout | None = None
    refs_before: str | None = None
    """Names the commits that a private copy had."""
    moved_in: tuple[str, ...] = ()
    """Files that are older than the call, and yet were not in its first snapshot."""
    outside: dict[str, str] = {}
    """The files and folders beyond the workspace that its command names, with their versions before it ran."""

    @property
    def is_open(self) -> bool:
        return not (self.after or self.gap)


class FileDiff(Documented, frozen=True):
    """One changed file or link. A renamed one is deleted and added."""

    path: str
    status: Literal["added", "modified", "deleted"]
    additions: int
    deletions: int
    binary: bool
    old_mode: str | None
    """In octal, like `new_mode`."""
    new_mode: str | None
    """In octal, such as `100644`. A link's is `120000`."""
    patch: str | None
    """To read, and not to apply. None if it was not asked for, or is past 256 KiB, or 4 MiB with those before it."""


class LeftOut(BaseModel, frozen=True):
    """A path that changed, but whose content is in no snapshot. It is neither undone nor applied."""

    path: str
    reason: Omission


class Diff(Documented, frozen=True):
    """What a turn or a step changed."""

    files: list[FileDiff] = []
    left_out: list[LeftOut] = []
    """At most 100."""
    gaps: list[str] = []
    """Why some calls' changes are missing here, such as that snapshots were off."""
    steps: list[int] = []
    """Those that changed the workspace, counted from 1."""
    undone: list[int] = []
    """Those of `steps` that have been undone."""
    isolated: bool = False
    """Whether the turn works in a private copy."""


class LastingCall(BaseModel, frozen=True):
    """A call that may have had effects outside the files, which going back to an earlier step does not take back."""

    turn_id: str
    step: int
    tool: str
    arguments: str
    """JSON, cut in the middle past 8,000 characters."""


class Skipped(BaseModel, frozen=True):
    """A path that a plan has to leave as it is."""

    path: str
    reason: str


class FilePlan(Diff, frozen=True):
    """What an undo, a redo, an apply or a retry from a step will do to the files, or has done."""

    id: str = ""
    """Give it back to agree to this plan and to no other."""
    folders: list[str] = []
    """Those that it makes, removes or gives another mode."""
    in_workspace: bool = False
    """Whether it writes to the workspace itself, and not just to a private copy."""
    uncertain: list[str] = []
    """Those of its paths that changed while a command ran, so that the change may be someone else's."""
    skipped: list[Skipped] = []
    calls: list[LastingCall] = []
    """For a retry: those whose effects stay, and which the model may make again."""
    commits: list[str] = []
    """For an apply: the job's newest 100 commits, oldest first, each as a short id and a subject."""
    branch: str | None = None
    """The branch that has them. Without one, an apply brings only their changes."""
    mixed: list[str] = []
    """The files in which the branch has the user's own uncommitted lines too, since the job built on them."""
    unchecked: str | None = None
    """For an apply: why the files that it leaves are not known to pass the turn's check."""
    needs_consent: bool = False
    complete: bool = True
    """False if `skipped` or `gaps` name something that was asked for and cannot be done."""
