"""perdure's side of a connection to Temporal: starting a turn's workflow, signalling it, and asking after it."""

import functools
import json
import logging
import pkgutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self
from urllib.parse import quote

from temporalio import client as temporal
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client, Plugin, WorkflowExecutionStatus
from temporalio.client import WorkflowExecution as Run
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes, WorkflowIDConflictPolicy
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import CompositePayloadConverter, DataConverter
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from perdure.errors import SettingsError, Unavailable
from perdure.settings import Settings
from perdure.text import headline, redact
from perdure.types.batches import workflow_id
from perdure.types.payloads import ACCEPTED, SEARCH_ATTRIBUTES, TASK_TIMEOUT, TurnInput
from perdure.types.schedules import temporal_id

_TIMEOUT = timedelta(seconds=4)
_SCHEDULE_TIMEOUT = timedelta(seconds=30)
"""A schedule is a workflow of Temporal's own, whose worker takes a while to start."""
_CATCH_UP = timedelta(days=3650)
"""However long Temporal was down, it wakes a schedule. perdure then runs only the latest time."""
FRESH_FOR = 1
"""Seconds for which one answer from Temporal stands for the next, so that a busy process sends no probe."""
logger = logging.getLogger(__name__)


class _Converter(PydanticPayloadConverter):
    """Shares pydantic's validators, which the SDK would build anew with the converter that each workflow gets."""

    _SHARED = tuple(PydanticPayloadConverter().converters.values())

    def __init__(self) -> None:
        CompositePayloadConverter.__init__(self, *self._SHARED)


class Cluster:
    def __init__(self, client: Client, settings: Settings, ui_url: str | None) -> None:
        self.client = client
        self.address = client.service_client.config.target_host
        self.ui_url = ui_url
        self._secrets = settings.secrets
        self._namespace_id: str | None = None
        self._answered_at = 0.0
        self._is_searchable = False

    @classmethod
    async def connect(cls, settings: Settings, address: str | None, ui_url: str | None, *, lazy: bool) -> Self:
        """With no address, the SDK finds it in the profile that the settings name."""
        variables = settings.temporal_env | ({"TEMPORAL_ADDRESS": address} if address else {})
        plugins = [_plugin(name) for name in settings.temporal_plugins]
        try:
            config = ClientConfig.load_client_connect_config(
                override_env_vars=variables, disable_file=not settings.uses_temporal_profile
            )
            config["plugins"] = [*config.get("plugins", []), *plugins]
            client = await Client.connect(
                **config, data_converter=DataConverter(_Converter), runtime=_runtime(), lazy=lazy
            )
        except (RuntimeError, ValueError, TypeError, OSError) as error:
            raise _away(address, error, settings.secrets) from None
        return cls(client, settings, ui_url)

    def link(self, turn_id: str) -> str | None:
        return self.ui_url and f"{self.ui_url}/namespaces/{self.client.namespace}/workflows/{quote(turn_id, safe='')}"

    async def check(self, *, anew: bool = False) -> str:
        """Prove that Temporal answers. Return the namespace's id, which no other cluster shares."""
        if self._namespace_id and not anew and time.monotonic() < self._answered_at + FRESH_FOR:
            return self._namespace_id
        with self._translating():
            try:
                return await self._probe(retry=False)  # so that a server that is down is reported at once
            except RPCError as error:
                # Temporal renews each connection after five minutes, which can break a call on its way.
                if error.status in (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED):
                    raise
                return await self._probe(retry=True)

    async def start(self, turn_id: str, task_queue: str, input: TurnInput) -> None:
        shown: list[SearchAttributePair[Any]] = []
        if input.begun and self._is_searchable:
            input = input.model_copy(update={"begun": input.begun.model_copy(update={"searchable": True})})
            values = zip(SEARCH_ATTRIBUTES, (input.begun and input.begun.conversation_id, "running"), strict=True)
            shown = [SearchAttributePair(SearchAttributeKey.for_keyword(name), value) for name, value in values]
        with self._starting(f"Turn {turn_id}"):
            await self.client.start_workflow(
                "Turn",
                input.model_dump(mode="json", exclude_defaults=True),
                id=turn_id,
                task_queue=task_queue,
                task_timeout=TASK_TIMEOUT,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                memo={ACCEPTED: True},
                search_attributes=TypedSearchAttributes(shown),
                static_summary=input.summary,
                request_eager_start=True,
                rpc_timeout=_TIMEOUT,
            )

    async def wake_batch(self, batch_id: str, task_queue: str) -> None:
        """Start a batch's workflow, or tell the one that runs to look again."""
        where: dict[str, Any] = {"id": workflow_id(batch_id), "task_queue": task_queue, "rpc_timeout": _TIMEOUT}
        with self._starting(f"Batch {batch_id}"):
            await self.client.start_workflow("Batch", batch_id, start_signal="wake", task_timeout=TASK_TIMEOUT, **where)

    async def put_schedule(self, schedule_id: str, task_queue: str, spec: temporal.ScheduleSpec, paused: bool) -> None:
        """Create a schedule or replace it. One wake-up at most waits behind another, since each covers all before."""
        id = temporal_id(task_queue, schedule_id)
        start = temporal.ScheduleActionStartWorkflow(
            "Occurrence", schedule_id, id=id, task_queue=task_queue, task_timeout=TASK_TIMEOUT
        )
        policy = temporal.SchedulePolicy(overlap=temporal.ScheduleOverlapPolicy.BUFFER_ONE, catchup_window=_CATCH_UP)
        schedule = temporal.Schedule(start, spec, policy, temporal.ScheduleState(paused=paused))
        with self._translating():
            try:
                await self.client.create_schedule(id, schedule, rpc_timeout=_TIMEOUT)
            except temporal.ScheduleAlreadyRunningError:
                handle = self.client.get_schedule_handle(id)
                await handle.update(lambda _: temporal.ScheduleUpdate(schedule), rpc_timeout=_SCHEDULE_TIMEOUT)
                await handle.describe(rpc_timeout=_SCHEDULE_TIMEOUT)  # an update is a signal, and this waits for it

    async def is_schedule_paused(self, id: str) -> bool | None:
        """Say whether it is paused in Temporal. None if Temporal does not have it."""
        with self._translating(), _unless_missing():
            found = await self.client.get_schedule_handle(id).describe(rpc_timeout=_SCHEDULE_TIMEOUT)
            return found.schedule.state.paused
        return None

    async def delete_schedule(self, id: str, *, with_histories: bool) -> None:
        with self._translating(), _unless_missing():
            await self.client.get_schedule_handle(id).delete(rpc_timeout=_TIMEOUT)
        if with_histories:
            with self._translating():
                query = f"TemporalScheduledById = {json.dumps(id, ensure_ascii=False)}"
                for run in [each async for each in self.client.list_workflows(query, rpc_timeout=_TIMEOUT)]:
                    await self.delete_run(run.id, run.run_id)

    async def signal(self, turn_id: str, name: str, *args: object) -> bool:
        """Send a signal. Return False if the turn has no running workflow."""
        with self._translating(), _unless_missing():
            await self.client.get_workflow_handle(turn_id).signal(name, args=args, rpc_timeout=_TIMEOUT)
            return True
        return False

    async def state(self, turn_id: str) -> WorkflowExecutionStatus | None:
        """Ask by workflow id, since a reset or a continue-as-new closes one run and opens another."""
        with self._translating(), _unless_missing():
            return (await self.client.get_workflow_handle(turn_id).describe(rpc_timeout=_TIMEOUT)).status
        return None

    async def running_among(self, turn_ids: list[str]) -> set[str]:
        """Ask Temporal's list, which lags: a turn that it leaves out must be asked after by itself."""
        query = f"ExecutionStatus = 'Running' AND WorkflowId IN ({json.dumps(turn_ids, ensure_ascii=False)[1:-1]})"
        with suppress(RPCError):
            if turn_ids:
                return {each.id async for each in self.client.list_workflows(query, rpc_timeout=_TIMEOUT)}
        return set()

    async def reset_to_start(self, turn_id: str) -> None:
        """Have an open workflow run again from its first task, with its signals. Its parent and its children stay."""
        handle = self.client.get_workflow_handle(turn_id)
        with self._translating(), _unless_missing():
            found = await handle.describe(rpc_timeout=_TIMEOUT)
            if found.status != WorkflowExecutionStatus.RUNNING:
                return
            events = handle.fetch_history_events(rpc_timeout=_TIMEOUT)
            tasks = (
                each.event_id async for each in events if each.HasField("workflow_task_completed_event_attributes")
            )
            if first_task := await anext(tasks, None):
                request = api.ResetWorkflowExecutionRequest(
                    namespace=self.client.namespace,
                    workflow_execution=WorkflowExecution(workflow_id=turn_id, run_id=found.run_id),
                    reason="perdure was upgraded, and cannot replay this history",
                    workflow_task_finish_event_id=first_task,
                    request_id=found.run_id,  # so that two workers reset it once
                )
                await self.client.workflow_service.reset_workflow_execution(request, retry=True, timeout=_TIMEOUT)

    async def fail_attempts(self, turn_id: str, worker_ids: Sequence[str]) -> bool:
        """Fail the attempts that these workers have begun, so that Temporal retries them. False if there are none."""
        service, namespace = self.client.workflow_service, self.client.namespace
        with self._translating(), _unless_missing():
            found = await self.client.get_workflow_handle(turn_id).describe(rpc_timeout=_TIMEOUT)
            held = [
                each.activity_id
                for each in found.raw_description.pending_activities
                if each.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
                and each.last_worker_identity.endswith(tuple(worker_ids))
            ]
            for activity_id in held:
                request = api.RespondActivityTaskFailedByIdRequest(
                    namespace=namespace, workflow_id=turn_id, run_id=found.run_id, activity_id=activity_id
                )
                request.failure.message = "The worker was lost."
                request.failure.application_failure_info.type = "Retrying"
                with _unless_missing():
                    await service.respond_activity_task_failed_by_id(request, timeout=_TIMEOUT)
            if held:  # or else the next workflow task would wait for that worker first
                execution = WorkflowExecution(workflow_id=turn_id, run_id=found.run_id)
                reset = api.ResetStickyTaskQueueRequest(namespace=namespace, execution=execution)
                await service.reset_sticky_task_queue(reset, timeout=_TIMEOUT)
            return bool(held)
        return False

    async def find_search_attributes(self) -> bool:
        """Say whether the cluster has our search attributes. Setting one that it lacks would stall the workflow."""
        with suppress(RPCError):
            query = " AND ".join(f"{name} = 'x'" for name in SEARCH_ATTRIBUTES)
            await self.client.count_workflows(query, rpc_timeout=_TIMEOUT)
            self._is_searchable = True
        return self._is_searchable

    async def list_runs(self, turn_id: str) -> list[Run]:
        """The list can lag behind, so the newest run is also asked after by itself."""
        with self._translating():
            query = f"WorkflowId = {json.dumps(turn_id, ensure_ascii=False)}"
            found = {run.run_id: run async for run in self.client.list_workflows(query, rpc_timeout=_TIMEOUT)}
            with _unless_missing():
                newest = await self.client.get_workflow_handle(turn_id).describe(rpc_timeout=_TIMEOUT)
                found[newest.run_id] = newest
        return list(found.values())

    async def delete_run(self, turn_id: str, run_id: str) -> None:
        execution = WorkflowExecution(workflow_id=turn_id, run_id=run_id)
        request = api.DeleteWorkflowExecutionRequest(namespace=self.client.namespace, workflow_execution=execution)
        with self._translating(), _unless_missing():
            await self.client.workflow_service.delete_workflow_execution(request, retry=True, timeout=_TIMEOUT)

    async def _probe(self, *, retry: bool) -> str:
        service = self.client.workflow_service
        if self._namespace_id is None:
            request = api.DescribeNamespaceRequest(namespace=self.client.namespace)
            found = await service.describe_namespace(request, retry=retry, timeout=_TIMEOUT)
            self._namespace_id = found.namespace_info.id
        else:
            await service.get_system_info(api.GetSystemInfoRequest(), retry=retry, timeout=_TIMEOUT)
        return self._namespace_id

    @contextmanager
    def _starting(self, what: str) -> Iterator[None]:
        """Only warn if Temporal is away. The store has accepted the work, so the sweep starts it later."""
        try:
            with self._translating():
                yield
        except Unavailable as error:
            logger.warning("%s is accepted, and starts when Temporal is back. %s", what, error)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
            self._answered_at = time.monotonic()
        except (RPCError, RuntimeError) as error:  # a lazy client's failure to connect is a RuntimeError
            self._answered_at = 0
            raise _away(self.address, error, self._secrets) from None


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


def _away(address: str | None, error: Exception, secrets: list[str]) -> Unavailable:
    reason = headline(redact(str(error), secrets), 200)
    return Unavailable(f"Cannot use Temporal at {address or 'its profile'}: {reason}. Check the TEMPORAL_* settings.")


def _plugin(name: str) -> Plugin:
    try:
        plugin = pkgutil.resolve_name(name)
    except Exception as error:
        raise SettingsError(f"temporal_plugins: cannot load {name!r}: {error}") from None
    if not isinstance(plugin, Plugin):
        raise SettingsError(f"temporal_plugins: {name!r} must be an instance of temporalio.client.Plugin.")
    return plugin


@functools.cache
def _runtime() -> Runtime:
    """The SDK's core prints to the terminal by itself unless its log is forwarded."""
    forwarding = LogForwardingConfig(logger=logging.getLogger("temporalio.core"))
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding)))
