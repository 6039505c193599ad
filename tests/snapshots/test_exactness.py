"""Whatever a turn does to the files, going back gives them exactly as they were."""

import asyncio
import itertools
import os
import shutil
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import perdure
from perdure.snapshots import scanning
from perdure.snapshots.objects import Objects
from tests.scripted_model import call
from tests.snapshots.folders import git, job, repository, tree, write

EXAMPLES = int(os.environ.get("EXAMPLES", 6))
NAMES = ["a", "b.txt", "-rf", "with space", "new\nline", 'q"\\*', "é", os.fsdecode(b"\xff"), ":(top)", "a.b"]
PATHS = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map("/".join)
CONTENTS = st.binary(max_size=40) | st.sampled_from([b"", b"one\r\ntwo\r\n", b"one\ntwo", b"$Id$\n"])
EDITS = st.tuples(
    st.sampled_from(["write", "write", "rename", "delete", "chmod", "link", "folder"]),
    PATHS,
    st.integers(0, 50),
    CONTENTS,
    st.sampled_from([0o600, 0o640, 0o755, 0o444, 0o4755]),
)
RARER = st.tuples(
    st.sampled_from(["hard link", "write"]),
    st.sampled_from([".gitignore", "a/.gitignore", "a/a/hard"]),
    st.integers(0, 50),
    st.sampled_from([b"", b"a\n", b"b.txt/\n"]),
    st.just(0),
)


def remove(path):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def edit(root, kind, name, pick, content, mode):
    """`name` takes the place of whatever is in its way. `pick` chooses among what exists."""
    new, existing = root / name, [root / each for each in sorted(tree(root))] or [root / name]
    old = existing[pick % len(existing)]
    if kind == "delete":
        remove(old)
    if kind == "chmod" and old.exists() and not old.is_symlink():
        old.chmod(mode | 0o700 * old.is_dir())
    if kind in ("delete", "chmod"):
        return
    if kind == "write" and pick % 2 and old.is_file():
        new = old
    for above in (each for each in reversed(new.parents) if root in each.parents):
        if above.is_symlink() or above.is_file():
            above.unlink()
        above.mkdir(exist_ok=True)
    remove(new)
    with suppress(OSError):  # such as a folder into itself
        {
            "write": lambda: new.write_bytes(content),
            "rename": lambda: old.rename(new),
            "link": lambda: new.symlink_to(os.path.relpath(old, new.parent)),
            "hard link": lambda: os.link(old, new, follow_symlinks=False),
            "folder": new.mkdir,
        }[kind]()


@settings(max_examples=2 * EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(EDITS | RARER, min_size=1, max_size=3), min_size=4, max_size=8))
def test_a_watched_workspace_has_the_snapshot_that_looking_at_every_file_gives(tmp_path_factory, monkeypatch, steps):
    root = tmp_path_factory.mktemp("watched")
    repository(root, {f"{above}/{name}/a": "1" for above in NAMES[:3] for name in NAMES[:3]})

    def snapshot(home, worth_watching):
        monkeypatch.setattr(scanning, "WORTH_WATCHING", worth_watching)
        with Objects.open(root.with_name(f"{root.name}-{home}.git")) as objects:
            return scanning.take(objects, root, [], ("turn", "any")).id

    for step in [[], *steps]:
        for each in step:
            edit(root, *each)
        assert snapshot("watched", 0) == snapshot("plain", 10**9)


async def test_an_undo_to_any_step_gives_that_steps_tree_and_leaves_git_alone(project, model):
    script, trees, numbers = [], [], itertools.count()

    @perdure.tool
    def change(step: int, context: perdure.ToolContext) -> str:
        """Change the files."""
        for each in script[step]:
            edit(context.workspace, *each)
        trees.append(tree(context.workspace))
        return "Changed."

    async def story(steps, order):
        root = project.folder / str(next(numbers))
        repository(root, {"a": "one\n", "b.txt/a": "two\n", ".gitattributes": "* text eol=crlf ident filter=spy\n"})
        for kind in ("clean", "smudge"):
            git(root, "config", f"filter.spy.{kind}", "touch .git/filtered; cat")
        script[:], trees[:], own = steps, [tree(root)], tree(root / ".git")
        turn = await job(client, model, *(call("change", step=at) for at in range(len(steps))), workspace=root.name)
        assert len(trees) == len(steps) + 1

        for step in (each for each in order if each <= len(steps)):
            await client.undo(turn.id, step=step, yes=True)
            assert tree(root) == trees[step - 1]
            await client.redo(turn.id, yes=True)
            assert tree(root) == trees[-1]
        for step in range(len(steps), 0, -1):
            await client.undo(turn.id, step=step, yes=True)
            assert tree(root) == trees[step - 1]
        assert tree(root / ".git") == own

    @settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.lists(EDITS, min_size=2, max_size=6), min_size=2, max_size=4), st.permutations([1, 2, 3, 4]))
    def holds(steps, order):
        asyncio.run_coroutine_threadsafe(story(steps, order), loop).result()

    loop = asyncio.get_running_loop()
    async with project.client(tools=[change], system_prompt="Work.") as client:
        await asyncio.to_thread(holds)


def test_what_git_ignores_by_the_settings_in_git_config_global_is_left_out(tmp_path, monkeypatch):
    write(tmp_path, {"config": f"[core]\nexcludesFile = {tmp_path}/ignore\n", "ignore": "*.private\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    repository(tmp_path / "project", {"a.py": "1", "notes.private": "2"})

    with Objects.open(tmp_path / "snapshots.git") as objects:
        scan = scanning.take(objects, tmp_path / "project", [], ("turn", "any"))

    assert git(tmp_path / "project", "ls-files") == "a.py\n"
    assert sorted(path for path, _ in scan.top.left_out) == [".git", "notes.private"]
