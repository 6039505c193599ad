"""The paths that are hidden from tools or read-only to them, and safe ways to resolve, query and remove paths."""

import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from perdure.settings import FILES, Settings, is_secret_file
from perdure.settings.sources import MCP_FILE, user_file
from perdure.types.tenants import TENANTS_FOLDER, TENANTS_MARKER

_CREDENTIALS = """
    .ssh .aws .azure .gnupg .kube .docker .oci .netrc .pgpass .my.cnf .npmrc .pypirc .git-credentials .vault-token
    .password-store .terraform.d/credentials.tfrc.json .cargo/credentials .cargo/credentials.toml .gem/credentials
    .m2/settings.xml .gradle/gradle.properties .cache/huggingface/token .cache/huggingface/stored_tokens .claude
    .claude.json .codex .config/gcloud .config/gh .config/glab-cli .config/git/credentials .config/op .config/rclone
    .config/temporalio .local/share/keyrings .mozilla .config/google-chrome .config/chromium .bash_history .zsh_history
    /etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssh /etc/ssl/private
""".split()  # noqa: SIM905
# The system's own comes first: a sandboxed command can put a `git` into an activated virtual environment.
GIT = shutil.which("git", path=os.defpath) or shutil.which("git") or "git"
GIT_VARIABLES = {"PATH": f"{os.defpath}:/usr/local/bin:/opt/homebrew/bin", "GIT_ALLOW_PROTOCOL": ""}
"""For perdure's own git. It finds no filter on the user's PATH, and fetches no missing object: both run programs."""
COPIES, ORIGINAL, ORIGIN = "copies", "original", "origin"
"""The home's folder of private copies, and the links beside each: to the user's folder, and to its git folder."""
SKILL_FOLDERS = (".agents/skills", ".claude/skills")
TMP = Path("/tmp")
_MOST_LINKS = 40


class View:
    """Where a path that a turn's commands use is on disk: the original's means the copy, and /tmp may be its own."""

    def __init__(self, settings: Settings, root: Path, tmp: Path | None = None) -> None:
        self.root, self.original = root, real(original(settings, root))
        mounts = {TMP: tmp} if tmp else {}
        if tmp:
            outside = [*(path for path in settings.read_paths if path != TMP), *settings.writable_paths]
            mounts |= {path: path for path in outside if TMP in (path, *path.parents) and not self.is_covered(path)}
        self._mounts = mounts | {root: root} | {self.original: root}

    def is_covered(self, path: Path) -> bool:
        """Say whether a path on disk is the original's, and so out of sight behind the copy."""
        return path.is_relative_to(self.original) and not path.is_relative_to(self.root)

    def on_disk(self, seen: Path) -> Path:
        top = holder(seen, self._mounts)
        return self._mounts[top] / seen.relative_to(top) if top else seen

    def seen(self, on_disk: Path) -> Path:
        sources = {source: top for top, source in self._mounts.items()}
        source = holder(on_disk, sources)
        return sources[source] / on_disk.relative_to(source) if source else on_disk

    def resolve(self, path: str | Path) -> Path:
        """Give the real place on disk of a command's path. Links are followed as they would be for a command."""
        if all(top == source for top, source in self._mounts.items()):
            return real(self.root / path)
        seen, links = Path("/"), 0
        ahead = [*(self.original / path).parts[1:]]
        while ahead:
            part = ahead.pop(0)
            seen = seen.parent if part == ".." else seen / part
            if os.path.islink(self.on_disk(seen)):  # noqa: PTH114 - pathlib's raises on a long name
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                seen, ahead[:0] = Path("/"), (seen.parent / self.on_disk(seen).readlink()).parts[1:]
        return self.on_disk(seen)


def holder(path: Path, folders: Iterable[Path]) -> Path | None:
    """The nearest of `folders` that is `path` or holds it."""
    return max((each for each in folders if path.is_relative_to(each)), default=None)


def credentials() -> list[Path]:
    return [*(Path.home() / name for name in _CREDENTIALS), _users_sign_ins()]


def sign_ins(settings: Settings, tenant: str | None) -> Path:
    """Give the folder of the tokens for MCP servers: a tenant's, or the user's for all their projects."""
    return settings.home / "sign-ins" / tenant if tenant else _users_sign_ins()


def _users_sign_ins() -> Path:
    return platformdirs.user_state_path("perdure") / "sign-ins"


def database_files(settings: Settings) -> list[Path]:
    """List the store's files, if it is SQLite."""
    database = settings.store_url.removeprefix("sqlite:///")
    endings = ("", "-wal", "-shm") if database != settings.store_url else ()
    return [Path(f"{Path(database).resolve()}{ending}") for ending in endings]


def original(settings: Settings, workspace: Path) -> Path:
    """The folder of which `workspace` is a private copy, or else itself. What is forbidden in one is so in both."""
    link = workspace.parent / ORIGINAL
    return link.readlink() if workspace.parent.parent == settings.home / COPIES and link.is_symlink() else workspace


def subfolder(settings: Settings, workspace: Path) -> Path:
    """Give the place in the workspace where the user typed the command."""
    top = original(settings, workspace)
    is_inside = settings.is_terminal and top in settings.started_in.parents
    return settings.started_in.relative_to(top) if is_inside else Path()


def users_skills(settings: Settings, workspace: Path, names: Iterable[str] = SKILL_FOLDERS) -> list[Path]:
    """List the folders of the user's own skills. Neither a service's turn nor a tenant's has them."""
    is_users = settings.is_terminal and settings.workspace / TENANTS_FOLDER not in original(settings, workspace).parents
    return [real(path) for name in names if is_users and (path := Path.home() / name).is_dir()]


def hidden(settings: Settings, workspace: Path) -> list[Path]:
    """List the paths that the sandbox hides. Not all of them exist."""
    stores = [settings.home, platformdirs.user_state_path("perdure"), *credentials(), *database_files(settings)]
    stores.append(user_file().parent)
    # A tenant's own folder is its workspace, which is laid over this.
    if (tenants := settings.workspace / TENANTS_FOLDER) != workspace and (tenants / TENANTS_MARKER).exists():
        stores.append(tenants)
    both = {workspace, original(settings, workspace)}
    others = {settings.folder, settings.started_in, settings.workspace} - both
    secret = [
        *(path for folder in others for path in _secret_files(folder, 1)),
        *(path for top in (*both, *users_skills(settings, workspace)) for path in _secret_files(top, 3)),
    ]
    holding = [path for top in both for path in _settings_files(settings, top) if _holds_a_secret(path, settings)]
    return [real(path) for path in (*stores, *secret, *holding)]


def read_only(settings: Settings, workspace: Path) -> list[Path]:
    """List the paths that the sandbox keeps read-only, since they are run outside it. Not all of them exist."""
    modules = [Path(source) if source.endswith(".py") else _module(source, settings) for source in settings.tools]
    ours = [Path(__file__).parents[1] / name for name in (".", "workflows", "activities", "worker")]
    programs = [*ours, Path(sys.prefix), Path(sys.base_prefix), platformdirs.user_cache_path("perdure")]
    paths = [*_settings_files(settings, workspace), *modules, *programs, *_git_controls(workspace)]
    found = [real(settings.folder / path.expanduser()) for path in paths]
    # A copy's .env is neither read as settings nor applied, and git must be able to change a tracked one.
    free = workspace / ".env" if original(settings, workspace) != workspace else None
    return [path for path in found if not workspace.is_relative_to(path) and not (path == free and path.exists())]


def repository_of(folder: Path) -> Path | None:
    """Find the top of the git repository that holds `folder`."""
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)


def git(folder: Path, *arguments: str) -> str:
    """Run git, and give what it prints: nothing outside a repository, or with no git."""
    return os.fsdecode(git_bytes(folder, *arguments)).removesuffix("\n")


def git_bytes(folder: Path, *arguments: str) -> bytes:
    # A repository's own settings can name a program as fsmonitor, and a read-only tool must not run it.
    command = [GIT, "-c", "core.fsmonitor=false", *arguments]
    env = os.environ | GIT_VARIABLES
    try:
        done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout


def real(path: Path) -> Path:
    # Twice: at a loop of links, realpath gives up and leaves the links in the rest of the path unresolved.
    return Path(os.path.realpath(os.path.realpath(path)))


def _secret_files(folder: Path, levels: int) -> Iterator[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if is_secret_file(entry.name) and os.path.isfile(entry):  # noqa: PTH113
                yield Path(entry)
            elif levels > 1 and entry.is_dir(follow_symlinks=False):
                yield from _secret_files(Path(entry), levels - 1)


def _settings_files(settings: Settings, workspace: Path) -> list[Path]:
    folders = {settings.folder, settings.started_in, settings.workspace, workspace}
    named = [folder / name for folder in folders for name in FILES]
    named += [settings.folder / MCP_FILE] * settings.is_terminal
    return [path for path in (*named, settings.mcp_config) if path and not path.is_dir()]


def _holds_a_secret(path: Path, settings: Settings) -> bool:
    with suppress(OSError):
        text = path.read_text(errors="replace") if path.is_file() else ""
        return any(secret in text for secret in settings.secrets)
    return False


def _module(name: str, settings: Settings) -> Path:
    """A module's file, or the whole package that it is in."""
    top = name.partition(".")[0]
    loaded = Path(getattr(sys.modules.get(top), "__file__", None) or settings.folder / top)
    return loaded.parent if loaded.name == "__init__.py" else loaded


def _git_controls(workspace: Path) -> list[Path]:
    """The hooks and settings of the repository and its submodules, and the files that say where those are."""
    said = git(workspace, "rev-parse", "--git-dir", "--git-common-dir", "--git-path", "hooks").splitlines()
    own = workspace / ".git"
    folders = {own, *(workspace / line for line in said[:2])}
    # Each is known by a file that is read-only itself, so that no command can make one unknown to the next.
    marks = ("modules/*/config", "modules/*/*/config", "worktrees/*/commondir")
    folders |= {path.parent for each in folders for mark in marks for path in each.glob(mark) if path.is_file()}
    names = ("hooks", "config", "config.worktree", "commondir")
    controls = [each / name for each in folders if each.is_dir() for name in names]
    return [*controls, *(workspace / line for line in said[2:]), *[own] * own.is_file()]


def remove_folder(folder: Path) -> None:
    """Remove a folder, even where a package manager has left parts that their owner may not write."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)
