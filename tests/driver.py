"""Runs turns with no Temporal: the real workflow class, activities and store, on the test's own event loop.

It is for what a turn does. What Temporal adds (replay, reset, timeouts, a worker's death) is tested on a real server.
"""

import asyncio
import dataclasses
import inspect
import time
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import get_type_hints

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from perdure.cluster import Cluster
from perdure.types.payloads import ACCEPTED
from perdure.worker import runtime
from perdure.workflows import effects, turn

CONVERTER = pydantic_data_converter.payload_converter
current, draining = ContextVar("run"), ContextVar("draining")


class Closed(BaseException):
    """The test is over. A mere cancellation would be taken for a stop."""


def sent(value, kind):
    """The value as it arrives through Temporal."""
    return CONVERTER.from_payloads(CONVERTER.to_payloads([value]), [kind])[0]


def call(function, *args):
    kinds = list(get_type_hints(function).values())
    return function(*(sent(arg, kind) for arg, kind in zip(args, kinds, strict=False)))


class Run:
    """What `temporalio.workflow` is to one turn."""

    time = staticmethod(time.time)
    unsafe = SimpleNamespace(is_replaying=lambda: False)
    ParentClosePolicy = SimpleNamespace(ABANDON=None)

    def __init__(self, driver, id, task_queue, input):
        self.driver, self.id, self.task_queue = driver, id, task_queue
        self.workflow, self.handlers = turn.TurnWorkflow(input), []
        self.task = self.spawn(lambda: call(self.workflow.run, input))

    def spawn(self, begin):
        async def work():
            current.set(self)
            with suppress(ApplicationError, Closed):
                if inspect.isawaitable(started := begin()):
                    await started

        task = asyncio.create_task(work())
        task.add_done_callback(self.driver.wake)
        return task

    def info(self):
        ids = {"workflow_id": self.id, "first_execution_run_id": "run", "continued_run_id": None}
        return SimpleNamespace(**ids, raw_memo={ACCEPTED}, is_continue_as_new_suggested=lambda: False)

    def patched(self, name):
        return True

    def set_current_details(self, text):
        self.details = text

    def all_handlers_finished(self):
        return all(handler.done() for handler in self.handlers)

    async def wait_condition(self, condition, *, timeout=None, timeout_summary=None):
        async with asyncio.timeout(timeout):
            await self.driver.until(condition)

    async def execute_activity(self, name, arg, *, result_type, is_local=False, **options):
        for attempt in range(1, 10**6):
            worker = await self.driver.until(lambda: self.driver.workers.get(self.task_queue))
            env = ActivityEnvironment()
            env.payload_converter = CONVERTER
            env.info = dataclasses.replace(env.info, workflow_id=self.id, attempt=attempt, is_local=is_local)
            worker.running[env] = task = asyncio.create_task(env.run(self._attempt, worker, name, arg))
            task.add_done_callback(self.driver.wake)
            await self.driver.until(task.done)  # like Temporal, it leaves an activity that is cancelled running
            del worker.running[env]
            try:
                return sent(task.result(), result_type)
            except ApplicationError as error:
                if error.non_retryable:
                    raise
                await asyncio.sleep(error.next_retry_delay.total_seconds())
            finally:
                self.driver.wake()
        return None

    async def execute_local_activity(self, *args, **options):
        return await self.execute_activity(*args, is_local=True, **options)

    async def start_child_workflow(self, name, input, *, id, **options):
        await self.driver.start(id, self.task_queue, input)
        return self.driver.runs[id].task

    def get_external_workflow_handle(self, id):
        return SimpleNamespace(signal=lambda name, args: self.driver.signal(id, name, *args))

    async def _attempt(self, worker, name, arg):
        draining.set(worker.draining)
        return await call(worker.activities[name], arg)


class Driver:
    """What `Cluster` is to a client."""

    address, ui_url, client = "127.0.0.1:0", None, SimpleNamespace(identity="test")

    def __init__(self, patch):
        self.runs, self.workers, self._changed, self._is_closed = {}, {}, asyncio.Event(), False
        for module in (turn, effects):
            patch.setattr(module, "workflow", _Current())
        patch.setattr(Cluster, "connect", lambda *args, **options: asyncio.sleep(0, self))
        patch.setattr(runtime, "Worker", self._worker)
        # A worker has one such event, where the SDK's test environment has one for each activity.
        patch.setattr(activity, "wait_for_worker_shutdown", lambda: draining.get().wait())

    async def close(self):
        self._is_closed = True
        self.wake()
        await asyncio.gather(*(run.task for run in self.runs.values()))

    def wake(self, *_):
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition):
        while not (value := condition()):
            if self._is_closed:
                raise Closed
            with suppress(TimeoutError):
                async with asyncio.timeout(0.05):
                    await self._changed.wait()
            for _ in range(3):  # the tasks that the change has woken take their turns first
                await asyncio.sleep(0)
        return value

    async def start(self, turn_id, task_queue, input):
        if await self.state(turn_id) != WorkflowExecutionStatus.RUNNING:
            self.runs[turn_id] = Run(self, turn_id, task_queue, input)

    async def signal(self, turn_id, name, *args):
        if is_open := await self.state(turn_id) == WorkflowExecutionStatus.RUNNING:
            run = self.runs[turn_id]
            run.handlers.append(run.spawn(lambda: call(getattr(run.workflow, name), *args)))
        return is_open

    async def state(self, turn_id):
        run = self.runs.get(turn_id)
        return run and (WorkflowExecutionStatus.COMPLETED if run.task.done() else WorkflowExecutionStatus.RUNNING)

    def link(self, turn_id):
        return None

    async def check(self, anew=False):
        return "namespace"

    async def find_search_attributes(self):
        return False

    async def running_among(self, turn_ids):
        return set()

    async def list_runs(self, turn_id):
        return []

    @asynccontextmanager
    async def _worker(self, client, *, task_queue, activities, **options):
        named = {activity._Definition.must_from_callable(each).name: each for each in activities}
        worker = self.workers[task_queue] = SimpleNamespace(activities=named, running={}, draining=asyncio.Event())
        self.wake()
        try:
            yield
        finally:
            del self.workers[task_queue]
            worker.draining.set()
            for env in worker.running:
                env.worker_shutdown()
                env.cancel(activity.ActivityCancellationDetails(worker_shutdown=True))
            await asyncio.gather(*worker.running.values(), return_exceptions=True)


class _Current:
    def __getattr__(self, name):
        return getattr(current.get(), name)
