import json

from tests.scripted_model import fail, say
from tests.servers import free_port


async def test_a_sound_set_up_passes_and_each_model_is_asked_with_the_real_tools(client, model, perdure):
    model.script(say("ok"), say("ok"))
    spare = {"spare": {"base_url": model.url, "api": "messages"}}

    report = json.loads((await perdure("doctor", "--json", models=spare)).stdout)

    verdicts = {part: finding["verdict"] for part, finding in report.items()}
    assert verdicts == dict.fromkeys(["settings", "sources", "store", "temporal", "workers", "model"], "ok")
    chat, messages = model.requests
    assert (chat.api, messages.api) == ("chat_completions", "messages")
    assert {"read_file", "shell"} < {tool["name"] for tool in messages.body["tools"]}
    assert "128,000, which is a guess" in report["model"]["detail"]


async def test_a_tool_whose_schema_the_provider_refuses_is_named(project, model, perdure):
    (project.folder / "shop.py").write_text("import perdure\n@perdure.tool\ndef refund(order: int):\n    'Refund.'\n")
    model.script(fail(400, "tools.0.custom.input_schema: JSON schema is invalid"), say("ok"))

    done = await perdure("doctor", code=1, tools="shop.py")

    assert "✗ model" in done.stdout and "without the tool refund" in done.stdout


async def test_each_problem_comes_with_its_fix(model, perdure):
    model.script(fail(404, "The model `typo` does not exist"))

    done = await perdure("doctor", code=1, model="typo", temporal_address=f"127.0.0.1:{free_port()}")

    problems = {line.split()[1]: line for line in done.stdout.splitlines() if line.startswith("✗")}
    assert problems.keys() == {"Temporal", "workers", "model"}
    assert "TEMPORAL_" in problems["Temporal"]
    assert "perdure worker" in problems["workers"]
    assert "PERDURE_MODEL" in problems["model"] and "The endpoint has: scripted" in problems["model"]


async def test_an_endpoint_that_is_down_gets_its_advice_once(perdure):
    done = await perdure("doctor", code=1, base_url=f"http://127.0.0.1:{free_port()}/v1")

    [line] = [line for line in done.stdout.splitlines() if line.startswith("✗ model")]
    assert "it was refused" in line and line.count("PERDURE_BASE_URL") == 1


async def test_a_busy_provider_is_not_taken_for_a_wrong_address(model, perdure):
    model.script(fail(503, "Overloaded"))

    done = await perdure("doctor", code=1)

    [line] = [line for line in done.stdout.splitlines() if line.startswith("✗ model")]
    assert line.endswith("Overloaded.") and "PERDURE_BASE_URL" not in line


async def test_a_refused_key_and_a_damaged_store_are_named_and_the_key_is_not(project, model, perdure):
    project.home.mkdir()
    (project.home / "perdure.db").write_text("This is no database. " * 100)
    model.script(fail(401, "Incorrect API key: sk-0123456789"))

    done = await perdure("doctor", "--ask", code=1, api_key="sk-0123456789")

    assert "✗ store" in done.stdout and "PERDURE_API_KEY" in done.stdout
    assert "sk-0123456789" not in done.stdout + done.stderr


async def test_a_wrong_setting_exits_2_and_names_its_line(project, perdure):
    (project.folder / "perdure.toml").write_text('\nmodle = "x"\n')

    done = await perdure("doctor", code=2)

    assert "line 2" in done.stdout and "Did you mean 'model'?" in done.stdout
