"""What git needs in order to do in the sandbox what it does outside."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from perdure.settings import Settings
from perdure.settings.sources import config_home
from perdure.tools import paths

_SETTING = re.compile(r"GIT_CONFIG_(COUNT|(KEY|VALUE)_\d+)")
_SETTINGS = {
    "commit.gpgSign": "false",  # the keys are hidden
    "tag.gpgSign": "false",
    "branch.autoSetupMerge": "false",  # or `git switch` to a remote's branch would fail at the read-only settings
}


def folders_outside(workspace: Path) -> list[Path]:
    """List the git folder of a workspace that is a linked work tree, a submodule or a part of a repository.

    A command can write a `.git` that names any repository. So the repository must name the workspace too.
    """
    said = paths.git(workspace, "rev-parse", "--show-toplevel", "--git-dir", "--git-common-dir").splitlines()
    if len(said) != 3:
        return []
    top, own, common = (paths.real(workspace / line) for line in said)
    if common.is_relative_to(workspace) or (top != workspace and not paths.git(workspace, "ls-files")):
        return []
    if own == common:
        named = paths.git(own, "config", "--file", "config", "core.worktree")
        is_its_own = paths.real(own / (named or "..")) == top
    else:
        is_its_own = own.parent == common / "worktrees" and _link_of(own) == top / ".git"
    return [common] if is_its_own else []


def needed(workspace: Path) -> list[Path]:
    """List what git must be able to read: the repository, and each work tree's `.git`, or `git gc` would prune it."""
    said = paths.git(workspace, "rev-parse", "--show-toplevel", "--git-common-dir").splitlines()
    links = [_link_of(each) for common in said[1:] for each in (workspace / common).glob("worktrees/*")]
    return [*(workspace / line for line in said), *filter(None, links)]


def _link_of(git_folder: Path) -> Path | None:
    """Give the `.git` file of the linked work tree that a git folder says it belongs to."""
    with suppress(OSError, ValueError):
        if (named := git_folder / "gitdir").is_file():
            link = paths.real(git_folder / os.fsdecode(named.read_bytes().removesuffix(b"\n")))
            return link if link.name == ".git" and link.is_file() else None
    return None


def as_tracked(path: Path) -> bytes | None:
    """Give a file as git's index has it, or None if it is not tracked."""
    if not paths.git(path.parent, "--literal-pathspecs", "ls-files", "--", path.name):
        return None
    return paths.git_bytes(path.parent, "cat-file", "blob", f":./{path.name}")


def refreshing(stand_in: Path) -> str:
    """Give a command that has git look at a tracked file's stand-in. Or `git stash` would try to replace it."""
    words = [paths.GIT, "-C", str(stand_in.parent), "--literal-pathspecs", "add", "--refresh", stand_in.name]
    return f"{shlex.join(words)} >/dev/null 2>&1\n"


def excludes(workspace: Path, untracked: list[Path], hidden: list[Path]) -> bytes:
    """Give the user's own excludes with these hidden paths added, so that no commit has their empty stand-ins."""
    patterns = []
    for path in untracked:
        top = paths.repository_of(path.parent) or workspace
        if path.is_relative_to(top):
            patterns.append(re.sub(rb"([][*?\\ ])", rb"\\\1", b"/" + bytes(path.relative_to(top))))
    scope, _, named = paths.git(workspace, "config", "--show-scope", "--path", "core.excludesFile").partition("\t")
    theirs = paths.real(workspace / (named or config_home() / "git/ignore"))
    # A command may have made the repository, and named there a file that it cannot read.
    is_readable = scope not in ("local", "worktree") or theirs.is_relative_to(workspace)
    is_readable = is_readable and theirs.is_file() and not any(map(theirs.is_relative_to, hidden))
    return b"\n".join([theirs.read_bytes() if is_readable else b"", *patterns, b""])


def environment(given: Mapping[str, str], settings: Settings, excludes: Path | None) -> dict[str, str]:
    """Add our settings to those in an environment. Secret ones go, and the rest are numbered anew: git takes no gap."""
    count = given.get("GIT_CONFIG_COUNT", "")
    numbers = range(min(int(count), len(given)) if count.isdecimal() else 0)
    theirs = [(given.get(f"GIT_CONFIG_KEY_{n}"), given.get(f"GIT_CONFIG_VALUE_{n}")) for n in numbers]
    pairs = [
        (key, value)
        for key, value in theirs
        if key and value is not None and not key.lower().endswith(".extraheader")
        if not settings.is_secret_variable(key.rpartition(".")[2], value)
    ]
    pairs += _SETTINGS.items()
    pairs += [("core.excludesFile", str(excludes))] if excludes else []
    kept = {name: value for name, value in given.items() if not _SETTING.fullmatch(name)}
    for number, (key, value) in enumerate(pairs):
        kept |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return kept | {"GIT_CONFIG_COUNT": str(len(pairs))}
