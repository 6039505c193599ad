"""A real model uses a real tool through each API of a real Ollama, and its worker is killed on the way."""

from contextlib import closing

import pytest

from perdure.embedded import Parts
from perdure.settings import SYSTEM_PROMPT, Settings
from tests.project import first, kinds_of, roles_of

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]


@pytest.mark.parametrize("api", ["chat_completions", "responses", "messages"])
async def test_a_real_model_reads_a_file_across_a_kill(project, tmp_path, api):
    (project.folder / "launch.txt").write_text("The launch code is 7421-MAPLE.\n")
    with closing(Parts(Settings(home=tmp_path / "ollama"))) as parts:
        local = {"model": "embedded", "base_url": await parts.model(), "api": api, "extra_body": {"temperature": 0}}
        project.values |= {"model": "local", "models": {"local": local}, "builtin_tools": "read_file"}
        project.values["system_prompt"] = SYSTEM_PROMPT  # under the long one, this small model makes up a path
        doomed = project.worker()
        async with project.client(worker=False) as client:
            turn = await client.start("Read the file launch.txt and tell me the launch code.")
            await first(client, turn, "TOOL_CALL_RESULT")
            doomed.kill()
            assert (await client.turn(turn.id)).status == "running"
            project.worker()
            turn = await client.result(turn.id)

            assert "7421-MAPLE" in turn.answer and turn.usage.prompt_tokens
            assert await roles_of(client, turn) == ["user", "assistant", "tool", "assistant"]
            assert (await kinds_of(client, turn)).count("tool_started") == 1
