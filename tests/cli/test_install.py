"""perdure outside its checkout."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.project import OFFLINE, PIP, ROOT
from tests.scripted_model import call, say


def test_every_package_that_the_source_imports_is_declared():
    def plain(requirement):
        return re.sub("[_.]", "-", re.match(r"[\w.-]+", requirement)[0].lower())

    project, imported = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], set()
    for path in (
        path for top in ("perdure", "activities", "worker", "workflows") for path in ROOT.glob(f"{top}/**/*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            imported |= {
                name.partition(".")[0] for name in ([node.module] if isinstance(node, ast.ImportFrom) else names)
            }
    declared = set(map(plain, [*project["dependencies"], *project["optional-dependencies"]["postgres"]]))
    pinned = "".join(path.read_text() for path in ROOT.glob("perdure/embedded/requirements/*.txt"))
    declared |= set(re.findall(r"(?m)^([\w-]+)==", pinned))
    owners = packages_distributions()
    outside = imported - sys.stdlib_module_names - {"perdure", "pytest"}  # pytest itself loads the plugin

    assert [name for name in outside if declared.isdisjoint(map(plain, owners[name]))] == []


@pytest.fixture
def git_url():
    return f"git+{ROOT.as_uri()}"


@pytest.mark.usefixtures("embedded")
@pytest.mark.parametrize(
    "source", [pytest.param("wheel", marks=pytest.mark.long), pytest.param("git_url", marks=pytest.mark.optin)]
)
def test_an_installed_copy_runs_beside_the_users_own_workflows_and_activities(project, model, source, request):
    site, package = project.root / "site", request.getfixturevalue(source)
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package], check=True)
    for name in ("workflows", "activities", "worker"):
        (project.folder / f"{name}.py").write_text("OWNER = 'the user'\n")
    (project.folder / "mine.py").write_text(
        "import perdure, perdure.workflows, workflows\n"
        "@perdure.tool(read_only=True)\n"
        "def where() -> str:\n"
        '    "Say where the modules are."\n'
        "    return f'{workflows.OWNER} {perdure.workflows.__file__}'\n"
    )
    model.script(call("where"), say("Done."))

    environment = project.environment(tools="mine.py") | {"PYTHONPATH": f"{project.folder}:{site}"}
    done = subprocess.run(
        [site / "bin/perdure", "run", "Go."], cwd=project.folder, env=environment, capture_output=True, text=True
    )

    assert (done.returncode, done.stdout) == (0, "Done.\n"), done.stderr
    assert model.requests[1].messages[-1]["content"] == f"the user {site}/perdure/workflows/__init__.py"
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "perdure"}


@pytest.mark.optin
@pytest.mark.timeout(3600)
def test_make_run_in_a_fresh_clone_answers_from_the_file_and_downloads_once(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    environment = os.environ | {"PERDURE_HOME": str(tmp_path / "home")}

    first, second = (
        subprocess.run(["make", "run"], cwd=tmp_path / "clone", env=environment, capture_output=True, text=True)
        for _ in range(2)
    )

    for done in (first, second):
        assert done.returncode == 0, done.stderr
        assert "read_file examples/launch.txt" in done.stderr and "7421-MAPLE" in done.stdout
    assert "Downloading" not in second.stderr
