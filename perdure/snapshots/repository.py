"""Making git work in a private copy. The user's repository is only read, and none of its hooks come along."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from perdure.snapshots.ignoring import git_folders
from perdure.snapshots.objects import NoSnapshot, git
from perdure.types.payloads import Plan

_PLAIN_SETTINGS = (
    r"^(user\.(name|email)|extensions\.(objectformat|refstorage)"
    r"|core\.(repositoryformatversion|autocrlf|eol|filemode|ignorecase))$"
)


def borrowed(plan: Plan) -> tuple[Path, Path] | None:
    """The git folders from which a copy has its history. A tenant's could point at another's, and so lend nothing."""
    own, common = (folder.resolve() for folder in git_folders(Path(plan.workspace)))
    return (own, common) if not plan.tenant and (own / "HEAD").is_file() and (common / "objects").is_dir() else None


def set_up(root: Path, workspace: Path, folders: tuple[Path, Path] | None) -> None:
    """`root` has its files, and no command has run in it yet."""
    git("init", "-q", "--template=", "--initial-branch=main", root)
    (root / ".git/info").mkdir()
    if folders:
        _borrow(root, *folders)
        _hide_left_out(root, workspace)
    else:
        _begin(root, workspace)


def _borrow(root: Path, own: Path, common: Path) -> None:
    """The same branches and index, with the objects read from where they are."""
    ours = root / ".git"
    (ours / "objects/info/alternates").write_bytes(os.fsencode(common / "objects") + b"\n")
    shared = ["packed-refs", "shallow", "info/exclude", "refs/**/*", "reftable/*"]
    for folder, patterns in ((common, shared), (own, ["HEAD", "index", "sharedindex.*"])):
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            if _is_plain(path) and path.suffix != ".lock":
                (target := ours / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, target)
    with suppress(NoSnapshot):  # it has none of them
        found = git("config", "-z", "--file", common / "config", "--get-regexp", _PLAIN_SETTINGS)
        for name, _, value in (os.fsdecode(each).partition("\n") for each in found.split(b"\0") if each):
            git("config", "--file", ours / "config", "--", name, value or "true")


def _hide_left_out(root: Path, workspace: Path) -> None:
    """A tracked file that is in no snapshot is not to show as deleted."""
    with suppress(NoSnapshot):
        missing = git("-C", root, "ls-files", "-z", "--deleted").split(b"\0")[:-1]
        left_out = b"".join(name + b"\0" for name in missing if os.path.lexists(workspace / os.fsdecode(name)))
        git("-C", root, "update-index", "-z", "--skip-worktree", "--stdin", input=left_out)


def _begin(root: Path, workspace: Path) -> None:
    """For a workspace that is not a repository's top, or is not on this machine: one commit of the files."""
    top = next((each for each in workspace.parents if (each / ".git").exists()), workspace)
    above = [each / ".gitignore" for each in reversed(workspace.parents) if each.is_relative_to(top)]
    (root / ".git/info/exclude").write_bytes(b"\n".join(path.read_bytes() for path in above if _is_plain(path)))
    author = ["-c", "user.name=perdure", "-c", "user.email=", "-c", "gc.auto=0"]
    with suppress(NoSnapshot):  # git refuses a few names, and the job can do without a first commit
        git("-C", root, "add", "--all", "--force")
        git("-C", root, *author, "commit", "-q", "--allow-empty", "-m", "The files as this copy began")


def _is_plain(path: Path) -> bool:
    """Through a link, a command could have a file that is hidden from it copied to where it can be read."""
    return path.is_file() and path.resolve() == path
