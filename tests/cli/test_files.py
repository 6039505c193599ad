"""Diff, undo, retry and apply from a terminal."""

from tests.project import results_of, settled
from tests.scripted_model import call, say
from tests.snapshots.folders import git, job, repository, tree


async def test_a_detached_job_in_a_sandboxed_copy_is_looked_at_and_applied(project, client, model, perdure):
    repository(project.folder, {"a": "1\n"})
    model.script(call("shell", command=f"echo 2 | tee a {project.folder}/b; git log --format=%s"), say("Done."))
    started = await perdure("run", "--isolated", "--sandbox", "--detach", "Go.")
    turn = await client.result(started.stdout.strip())
    assert "First" in (await results_of(client, turn))[0] and git(project.folder, "status", "--short") == ""

    git(project.folder, "apply", "--check", input=(await perdure("turns", "diff", turn.id)).stdout.encode())
    (project.folder / "a").write_text("mine\n")
    assert "conflicts: a." in (await perdure("turns", "apply", turn.id, code=1)).stderr
    git(project.folder, "checkout", "a")
    assert "Applied: 2 files changed, +2 -1" in (await perdure("turns", "apply", turn.id)).stdout


async def test_a_retry_from_a_step_first_lists_what_it_cannot_take_back(project, client, model, perdure):
    turn = await job(client, model, "touch a", "touch b")
    model.script(say("Better."))
    retry = ("turns", "retry", turn.id, "--from-step", "2", "--message", "No b.")
    assert "Add --yes" in (await perdure(*retry, code=1)).stderr and len((await client.turns()).items) == 1
    done = await perdure(*retry, "--yes")
    assert "not taken back" in done.stderr and "touch b" in done.stderr and "touch a" not in done.stderr
    again = (await client.turns()).items[0]
    assert again.id in done.stdout and (await settled(client, again)).answer == "Better."
    assert [*tree(project.folder)] == ["a"]


async def test_an_undo_shows_its_plan_needs_a_yes_and_says_what_is_left(project, client, model, perdure):
    (project.folder / ".env").write_text("KEY=1")
    turn = await job(client, model, "touch a mine; rm .env")
    before = tree(project.folder)
    assert "D a +0 -0 ?" in (await perdure("turns", "undo", turn.id, "--dry-run")).stderr
    assert "Add --yes" in (await perdure("turns", "undo", turn.id, code=1)).stderr and tree(project.folder) == before

    done = await perdure("turns", "undo", turn.id, "--yes", "--keep", "mine", code=1)

    assert "Undone in part: 1 file" in done.stdout and "Left as it is: .env" in done.stderr
    assert [*tree(project.folder)] == ["mine"]


async def test_a_yes_typed_before_the_plan_was_shown_does_not_agree_to_it(project, client, model, terminal):
    turn = await job(client, model, "touch a")
    undo = terminal("turns", "undo", turn.id)
    undo.types("y")
    await undo.sees("Go ahead?")
    undo.types("n")

    assert await undo.exit_code() == 1 and [*tree(project.folder)] == ["a"]


async def test_chat_undoes_a_command_once_the_plan_has_been_seen(project, client, model, terminal):
    model.script(call("shell", command="touch a"), say("Done."))
    chat = terminal("chat")
    for shown, typed in {
        "/help": "Go.",
        "1 file changed": "/undo",
        "type /undo again": "/undo",
        "Undone": "/quit",
    }.items():
        await chat.sees(shown)
        assert (project.folder / "a").exists() == (typed == "/undo")
        chat.types(typed)
    assert await chat.exit_code() == 0


async def test_chat_asks_about_the_copys_file_and_shows_undoes_and_applies(project, client, model, terminal):
    project.values["approval"] = "ask"
    model.script(*(call("write_file", path="a", content=each) for each in ("first\n", "second\n")), say("Done."))
    chat = terminal("chat", "--isolated")
    dialogue = {
        "/help": "Go.",
        "+ first": "y",
        "- first": "y",
        "1 file changed, +1 -0, in a private copy": "/diff",
        "+second": "/undo",
        "Undone": "/redo",
        "Redone": "/apply",
        "Applied": "/quit",
    }
    for shown, typed in dialogue.items():
        await chat.sees(shown)
        if typed == "y":
            await chat.sees("Allow it?")
        chat.types(typed)
    assert await chat.exit_code() == 0 and (project.folder / "a").read_text() == "second\n"
