"""One rule says which variables and files are secrets."""

import pytest

from perdure.settings import Settings, is_secret_file
from perdure.tools import paths
from perdure.tools.shell import sandbox

SECRET = "wJalrXUtnFEMI/K7MDENG/bPxRfiCY"


@pytest.mark.parametrize("name", ["AWS_SECRET_ACCESS_KEY", "GH_TOKEN", "PGPASSWORD", "MYSQL_PWD", "STRIPE_KEY_LIVE"])
def test_a_secret_variable_is_redacted_and_stays_out_of_the_sandbox(settings, monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    assert SECRET in settings.secrets and name not in sandbox.environment(settings.environment, settings)


@pytest.mark.parametrize(
    "name", ["GIT_CONFIG_KEY_0", "GIT_AUTHOR_NAME", "TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PWD", "KEY_FILE", "MONKEY"]
)
def test_a_variable_that_only_sounds_like_one_is_left_alone(settings, monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    assert SECRET not in settings.secrets and name in sandbox.environment(settings.environment, settings)


async def test_a_command_can_use_a_secret_and_not_show_it(call, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    result = await call("shell", command="echo $AWS_SECRET_ACCESS_KEY ${#AWS_SECRET_ACCESS_KEY} postgres")
    assert result.content == f"[redacted] {len(SECRET)} postgres\n"


def test_the_secrets_in_the_folders_files_are_redacted(workspace):
    (workspace / ".env.local").write_text(f"not a binding\nSTRIPE_KEY={SECRET}\nSITE=www.shop.example.com\n")
    (workspace / ".env.example").write_text("STRIPE_KEY=your-key-goes-here\n")
    assert {SECRET, "www.shop.example.com", "your-key-goes-here"} & {*Settings.load().secrets} == {SECRET}


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [(".env.local", True), ("prod.env", True), ("id_rsa", True), (".env.example", False), ("id_rsa.pub", False)],
)
async def test_the_file_tools_and_the_sandbox_agree_about_a_file(call, settings, workspace, name, is_secret):
    (path := workspace / "app" / name).parent.mkdir()
    path.write_text("needle")

    read, found = await call("read_file", path=f"app/{name}"), await call("search_files", pattern="needle")

    assert is_secret_file(name) == (path in paths.hidden(settings, workspace)) == is_secret
    assert ("needle" in read.content) == ("needle" in found.content) == (not is_secret)


async def test_no_write_puts_the_mark_in_place_of_a_secret(call, workspace, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    (file := workspace / "conf").write_text(before := f"key = {SECRET}\nport = 1\n")
    shown = (await call("read_file", path="conf")).content

    results = [
        await call("write_file", path="conf", content=shown),
        await call("edit_file", path="conf", old="key = [redacted]", new="KEY = [redacted]"),
        await call("edit_file", path="conf", old="port = 1", new="key = [redacted]"),
    ]

    assert {each.outcome for each in results} == {"error"} and file.read_text() == before


def test_secrets_are_found_where_a_users_test_has_replaced_the_environment_with_a_dict(monkeypatch):
    settings = Settings.load()
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", {"SHOP_API_KEY": SECRET})
        assert SECRET in settings.secrets
