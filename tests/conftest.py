import functools
import gc
import os
import signal
import subprocess

import pytest
from playwright.async_api import async_playwright, expect
from sqlalchemy import create_engine

from perdure.store import database, turns
from perdure.worker import sweep
from tests.console.browser import Chromium, find_browser
from tests.driver import Driver
from tests.project import OFFLINE, PIP, ROOT, THEIRS, Project
from tests.scripted_model import ScriptedModel
from tests.servers import Postgres, Temporal


def pytest_configure():
    gc.set_threshold(50_000)


def pytest_collection_finish():
    """As in a service. A full collection of all that the tests import would stall the workers in this process."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def scratch_environment(tmp_path_factory):
    """No test sees the caller's endpoint, cluster or home. Only the cache of downloads is shared."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(THEIRS)]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        # Several Temporal servers share the cores, and Go's defaults spend much of them on collecting and spinning.
        patch.setenv("GOGC", "400")
        patch.setenv("GOMAXPROCS", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """Under `nohup` or `&`, children would inherit ignored signals. They do not inherit a handler that does nothing."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


class CompiledStatements(dict):
    """SQLAlchemy's cache, by the kind of database where it would be by engine."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


@pytest.fixture(scope="session", autouse=True)
def statements_compiled_once():
    """Each test has a store of its own, and compiling its SQL anew would be a third of a short test's work."""
    sharing = functools.partial(create_engine, execution_options={"compiled_cache": CompiledStatements()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "create_engine", sharing)
        yield


@pytest.fixture
def prompt_sweep(monkeypatch):
    """The sweep looks at turns and batches at each tick, and not every few seconds."""
    monkeypatch.setattr(turns, "CHECK_AFTER", sweep.TICK)
    monkeypatch.setattr(sweep, "BATCHES_EVERY", 0)


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    with Temporal(tmp_path_factory.mktemp("temporal"), ui=True) as server:
        yield server


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
async def driver(monkeypatch):
    driver = Driver(monkeypatch)
    yield driver
    await driver.close()


@pytest.fixture
def project(tmp_path, model, request):
    """Its turns run on a real Temporal or, if it is marked `no_temporal` alone, on the driver."""
    marks = {mark.name for mark in request.node.iter_markers()}
    temporal = request.getfixturevalue("driver" if "no_temporal" in marks and "temporal" not in marks else "temporal")
    project = Project(tmp_path, temporal, model.url)
    yield project
    project.close()
    project.print_logs()


@pytest.fixture(params=["sqlite", "postgres"])
def each_database(request, project):
    """Runs the test once on each database. List it before `client`."""
    if request.param == "postgres":
        project.values["database_url"] = request.getfixturevalue("postgres").new_database()
    return request.param


@pytest.fixture
def sql(each_database, project):
    """An engine on the project's store, on each database."""
    engine = create_engine(project.settings().store_url.replace("postgresql:", "postgresql+psycopg:"))
    yield engine
    engine.dispose()


@pytest.fixture
async def client(project):
    """A client with a worker in this process."""
    async with project.client(shutdown_grace=0) as client:
        yield client


@pytest.fixture
def browser_name():
    return "chromium"


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    with Chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
async def page(browser_name, request):
    """A tab of a real browser, in a context of its own. The tests share one Chromium."""
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        if browser_name == "chromium":
            browser = await playwright.chromium.connect_over_cdp(request.getfixturevalue("chromium").url)
        else:
            browser = await playwright.firefox.launch(executable_path=find_browser("firefox"), channel="moz-firefox")
        async with await browser.new_context() as context:
            context.set_default_timeout(60_000)
            yield await context.new_page()
