"""Looking at folders and repositories as their user would."""

import os
import stat
import subprocess
from pathlib import Path

from tests.project import finish
from tests.scripted_model import call, say

LINES = "".join(f"line {number}\n" for number in range(1, 21))


def tree(root, skip=(".git",)):
    """Each path's mode, with its bytes or its link's target."""
    found = {}
    for above, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in skip]
        for path in (Path(above, name) for name in (*folders, *files) if name not in skip):
            mode = path.lstat().st_mode
            content = path.readlink() if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None
            found[str(path.relative_to(root))] = (mode, content)
    return found


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(root, *args, input=b""):
    command = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com", *args]
    done = subprocess.run(command, cwd=root, input=input, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace")


def repository(root, files):
    write(root, files)
    git(root, "init", "-q")
    git(root, "add", "--all")
    git(root, "commit", "-qm", "First")


async def job(client, model, *steps, **fields):
    """A turn that has taken these steps. A string is a command."""
    model.script(*(call("shell", command=each) if isinstance(each, str) else each for each in steps), say("Done."))
    turn = await finish(client, **fields)
    assert turn.status == "completed", turn
    return turn


def stored(project):
    folders = project.home.glob("snapshots/*.git")
    command = ["cat-file", "--batch-all-objects", "--batch"]
    return "".join(git(folder, *command) for folder in folders)


def paths(diff):
    return [each.path for each in diff.files]
