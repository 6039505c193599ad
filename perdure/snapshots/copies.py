"""An isolated conversation's files. The store says which snapshot they are at, and any home can build that."""

import secrets
from contextlib import suppress

from perdure.errors import FileConflict
from perdure.snapshots import disk, merging, repository, scanning, trees
from perdure.snapshots.objects import NoSnapshot, Objects, Owner, replace
from perdure.snapshots.site import Site
from perdure.store import copies, files
from perdure.tools import bounds
from perdure.tools.removal import remove_folder

REBUILT = (
    "[perdure] Your private copy of the workspace was rebuilt from its snapshot, and has every finished step's files. "
    "What git ignores, such as installed packages and build output, is gone. So are running commands, and any commits "
    "that you made. Its path may have changed, so use relative paths."
)
_FULL = f"The copy's snapshots have passed {copies.MAX_BYTES // 1024**2} MiB in the store"


class Copy:
    """One piece of work on a copy. Whoever changes its folder holds `site.open(alone=True)`."""

    def __init__(self, site: Site, objects: Objects) -> None:
        assert site.plan.copy_id
        self.id, self.site, self.objects = site.plan.copy_id, site, objects
        self.owner: Owner = ("copy", self.id)
        self._mark = site.root.with_name("at")
        """Names the snapshot that the folder descends from."""

    def bring_up(self) -> str:
        """Make the folder, or catch it up with what other homes have done. Gives the snapshot that it is at."""
        site = self.site
        head = site.read(copies.get, self.id).snapshot
        is_new = head is None
        head = head or self._begin()
        at = self._mark.read_text() if self._mark.exists() and site.root.is_dir() else None
        if at == head:
            return head
        self.fetch(head)
        if at is None:
            self._build(head)
            if not is_new:
                site.write(files.tell, site.turn_id, secrets.token_hex(8), REBUILT)
        else:
            self._catch_up(at, head)
        replace(self._mark, head.encode())
        return head

    def record(self, since: str, snapshot: str) -> str:
        """Make `snapshot` the copy's, if that is still at `since`. Otherwise merge with whoever came first."""
        while True:
            self.objects.pin(self.owner, snapshot)
            self.share(snapshot, since)
            if self.site.write(copies.move, self.id, since, snapshot):
                replace(self._mark, snapshot.encode())
                return snapshot
            since = self.bring_up()
            snapshot = self.scan()

    def scan(self) -> str:
        return scanning.take(self.objects, self.site.root, self.site.private, self.owner).id

    def share(self, snapshot: str, since: str | None) -> None:
        """Put into the store what `snapshot` adds to `since`."""
        site = self.site
        if snapshot != since and site.read(copies.wants, self.id, snapshot):
            pack = self.objects.export([snapshot], since)
            if not site.write(copies.add_pack, self.id, snapshot, since, pack[: copies.MAX_BYTES + 1]):
                site.write(files.warn, site.turn_id, f"{_FULL}, so from now on only this home has its files.")

    def fetch(self, *snapshots: str) -> None:
        """Get from the store whichever of these this home lacks."""
        if missing := [each for each in snapshots if not self.objects.has(each)]:
            since = self.site.read(copies.increments, self.id)
            for wanted in missing:
                chain, snapshot = [], wanted or None
                while snapshot and not self.objects.has(snapshot):
                    if snapshot not in since:
                        raise NoSnapshot(f"{_FULL}, so only its first home has its files. Go on there.")
                    chain.append(snapshot)
                    snapshot = since[snapshot]
                for each in reversed(chain):
                    self.objects.take_in(self.site.read(copies.pack, self.id, each))
            self.objects.pin(self.owner, *missing)

    def _begin(self) -> str:
        site = self.site
        with site.open(site.workspace):
            base = scanning.take(self.objects, site.workspace, site.private, self.owner).id
        self.share(base, None)
        return site.write(copies.begin, self.id, base)

    def _build(self, head: str) -> None:
        root = self.site.root
        self.objects.pin(self.owner, head)
        self._mark.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            remove_folder(root)
        root.mkdir()
        with suppress(FileExistsError):
            root.with_name(bounds.ORIGINAL).symlink_to(self.site.workspace)
        disk.write(self.objects, root, self._between(None, head), careful=False)
        repository.set_up(root, self.site.workspace, repository.borrowed(self.site.plan))

    def _catch_up(self, at: str, head: str) -> None:
        """What has changed here meanwhile is kept where it can be. Otherwise the recorded work stands."""
        root = self.site.root
        self.objects.pin(self.owner, head)
        try:
            changes = merging.plan(self.objects, root, self._between(at, head))
        except FileConflict as conflict:
            changes = self._between(self.scan(), head)
            told = f"[perdure] Another worker changed {conflict.named} at the same time, and its version stands. "
            told += "Check that your latest changes are there."
            self.site.write(files.tell, self.site.turn_id, secrets.token_hex(8), told)
        disk.write(self.objects, root, changes, careful=False)

    def _between(self, old: str | None, new: str) -> list[trees.Change]:
        return [change for change in trees.compare(self.objects, old, new) if not change.omission]
