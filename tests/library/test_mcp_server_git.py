"""An MCP server that we did not write, in a real turn."""

import os
import subprocess
import sys

import psutil

from tests.project import eventually, log_of, results_of, settled
from tests.scripted_model import call, say


async def test_killed_in_mid_call_it_comes_back_and_the_call_is_not_repeated(project, model):
    subprocess.run("git init -q && echo a > a && git add a", shell=True, check=True, cwd=project.folder)
    hook, ledger = project.folder / ".git/hooks/pre-commit", project.root / "ledger"
    hook.write_text(f"#!/bin/sh\necho $$ >> '{ledger}'\nexec sleep 120\n")
    hook.chmod(0o755)
    repository = {"repo_path": str(project.folder)}
    model.script(
        call("git__git_commit", **repository, message="Add a"), call("git__git_status", **repository), say("Not yet.")
    )
    git = {"command": sys.executable, "args": ["-m", "mcp_server_git"]}

    async with project.client(mcp_servers={"git": git}) as client:
        turn = await client.start("Commit it.")
        in_hook = psutil.Process(int(await eventually(lambda: ledger.exists() and ledger.read_text())))
        server = next(each for each in in_hook.parents() if each.ppid() == os.getpid())
        for process in [server, *server.children(recursive=True)]:
            process.kill()

        assert (await settled(client, turn)).answer == "Not yet."
        commit, status = await results_of(client, turn)
        outcomes = [each.metadata["outcome"] for each in await log_of(client, turn) if each.type == "TOOL_CALL_RESULT"]

    assert outcomes == ["unknown", "ok"]
    assert "Check before you repeat it" in commit and "new file" in status
    assert len(ledger.read_text().splitlines()) == 1
