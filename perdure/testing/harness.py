"""One test's perdure: a scratch home, a task queue of its own, a scripted model, and a worker that can be crashed."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from temporalio import activity

from perdure.activities.services import again
from perdure.client import Client
from perdure.settings import Settings
from perdure.store import Store
from perdure.testing.model import Request, Response, ScriptedModel
from perdure.tools import Agent, Tool
from perdure.turns import receipts, waits
from perdure.types.payloads import ModelResult
from perdure.types.turns import Turn

PATIENCE = 30


class Harness:
    def __init__(self, folder: Path, temporal_address: str, model: ScriptedModel) -> None:
        self.model = model
        self.workspace = folder / "workspace"
        self.workspace.mkdir()
        self.crashes = 0
        self._settings = {
            "home": folder / "home",
            "workspace": self.workspace,
            "temporal_address": temporal_address,
            "task_queue": f"test-{secrets.token_hex(6)}",
            "base_url": model.url,
            "model": "scripted",
            "api": "chat_completions",
            "context_tokens": 128_000,
            "public_url": "http://127.0.0.1:8321",
            "shutdown_grace": 0,
        }
        self._crash_steps: set[int] = set()

    @property
    def requests(self) -> list[Request]:
        """What the model has been asked."""
        return self.model.requests

    def script(self, *replies: Response) -> None:
        """Have the model give these replies, in order, whichever agent asks and whichever model it names.

        A script that has run out gives 400, which fails the turn. For children that run at once, set
        `harness.model.respond` to a function of the request.
        """
        self.model.script(*replies)

    @asynccontextmanager
    async def client(
        self, *agents: Agent[Any], tools: Sequence[Tool] = (), deps: object = None, **settings: Any
    ) -> AsyncIterator[Client]:
        """A client, with a worker that has this code. No settings are read from files or the environment."""
        chosen = Settings.model_validate(self._settings | settings)
        ready, ends, leaving = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def work() -> None:
            while not leaving.is_set():
                async with Client(chosen, worker=True, tools=tools, agents=agents, deps=deps) as worker:
                    self._rig(worker._store, ends)
                    ready.set()
                    await ends.wait()
                    ends.clear()

        working = asyncio.create_task(work())
        working.add_done_callback(lambda _: ready.set())
        try:
            await ready.wait()
            if working.done():
                working.result()
            async with Client(chosen) as self._client:
                yield self._client
        finally:
            leaving.set()
            ends.set()
            await working

    async def settled(self, turn: Turn) -> Turn:
        """The turn once it has ended, or needs a person or a system."""
        turn = await self._client.turn(turn.id, wait=PATIENCE)
        assert turn.status not in ("queued", "running"), f"The turn is still {turn.status} after {PATIENCE} s."
        return turn

    async def skip_timer(self, turn: Turn) -> Turn:
        """Have the turn's next sleep, or the deadline of its next approval, question or pause, pass at once."""
        async with asyncio.timeout(PATIENCE):
            while not await self._client._store.write(waits.expire, turn.id):
                await asyncio.sleep(0.01)
        return await self._client.turn(turn.id)

    def crash_at(self, step: int) -> None:
        """Lose the worker in this step, counted from 1, and have a new one replay the turn.

        It is lost at the worst moment: a tool has acted, and its result is not yet recorded. In a step with no call,
        the reply is recorded and Temporal has not heard of it.

        The worker is in the test's process, so `deps` live on.
        """
        self._crash_steps.add(step)

    def _rig(self, store: Store, crashed: asyncio.Event) -> None:
        persist, steps = store.persist, dict[str | None, int]()

        async def crash_if_due(step: int | None) -> None:
            if step in self._crash_steps:
                self._crash_steps.discard(step)
                self.crashes += 1
                crashed.set()
                await activity.wait_for_worker_shutdown()
                raise again("The test has crashed this worker.", 0)

        async def persist_or_crash(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if fn in (receipts.finish, receipts.defer):
                await crash_if_due(steps.get(activity.info().workflow_id))
            result = await persist(fn, *args, **kwargs)
            if isinstance(result, ModelResult) and result.step.reply:
                step = steps[activity.info().workflow_id] = result.step.iteration + 1
                if not any(call.kind != "answer" and not call.refusal for call in result.step.calls):
                    await crash_if_due(step)
            return result

        store.persist = persist_or_crash  # type: ignore[method-assign]
