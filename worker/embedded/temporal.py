"""How Temporal's single-binary server is run."""

import asyncio
import time
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from perdure.errors import Unavailable
from perdure.types.payloads import SEARCH_ATTRIBUTES
from perdure.worker.embedded.supervisor import Recipe

RETENTION = timedelta(days=30)
_PATIENCE = 30
"""The server listens before it is healthy, and the SDK does not retry a first connection."""

_TUNING = (
    # The stock limit of 20 polls a second makes every activity wait about 100 ms.
    "history.transferProcessorMaxPollRPS=1000",
    "history.timerProcessorMaxPollRPS=1000",
    "system.enableActivityEagerExecution=true",
    # A workflow's deletion waits for this bookkeeping, by default for a minute or two.
    'history.transferProcessorUpdateAckInterval="1s"',
)


class EmbeddedTemporal(NamedTuple):
    address: str
    ui_url: str


def temporal_argv(program: Path, folder: Path, port: int | str, ui_port: int | str | None = None) -> list[str]:
    """The tuned server on loopback, with its database in `folder`. With no `ui_port` it has no UI."""
    return [
        *(str(program), "server", "start-dev", "--disable-config-file", "--disable-config-env", "--log-level=error"),
        *("--ip=127.0.0.1", f"--port={port}", f"--ui-port={ui_port}" if ui_port else "--headless"),
        f"--db-filename={folder / 'temporal.db'}",
        *(f"--sqlite-pragma={pragma}" for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON")),
        *(f"--dynamic-config-value={value}" for value in _TUNING),
        *(f"--search-attribute={name}=Keyword" for name in SEARCH_ATTRIBUTES),
    ]


def recipe(program: Path) -> Recipe:
    """Parts run in the supervisor's folder, so that is where the database is."""
    argv = temporal_argv(program, Path(), "{port}", "{ui_port}")
    return Recipe(argv=argv, env={}, ports=["{port}", "{ui_port}"])


async def prepare(starting: Future[list[int]]) -> EmbeddedTemporal:
    """Wait for the server's ports, and set its retention: it has no flag for that, and its default is one day."""
    # These slow imports overlap with the server's start.
    from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, UpdateNamespaceRequest
    from temporalio.service import ConnectConfig, RPCError, ServiceClient

    port, ui_port = await asyncio.wrap_future(starting)
    address = f"127.0.0.1:{port}"
    update = UpdateNamespaceRequest(namespace="default")
    update.config.workflow_execution_retention_ttl.FromTimedelta(RETENTION)
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            service = (await ServiceClient.connect(ConnectConfig(address, lazy=True))).workflow_service
            namespace = await service.describe_namespace(DescribeNamespaceRequest(namespace="default"), retry=True)
            if namespace.config.workflow_execution_retention_ttl.ToTimedelta() < RETENTION:
                await service.update_namespace(update, retry=True)
            return EmbeddedTemporal(address, f"http://127.0.0.1:{ui_port}")
        except (RPCError, RuntimeError) as error:
            if time.monotonic() > deadline:
                raise Unavailable(f"The embedded Temporal at {address} does not answer: {error}. Try again.") from None
            await asyncio.sleep(0.05)
