"""The local activities. Each is one transaction of the store, and safe to run again."""

import logging

from pydantic import TypeAdapter, ValidationError
from temporalio import activity

from perdure import logs
from perdure.activities.attempts import attempting
from perdure.activities.services import Services
from perdure.errors import InvalidRequest, explain
from perdure.store import admission, approvals, delegation, ending, line, receipts, steering
from perdure.types.payloads import ApproveSignal, Beginning, CallResult, Child, Ending, Outcome, Pause, Steer, TurnInput
from perdure.types.turns import TurnRequest, UserText, is_id

logger = logging.getLogger(__name__)


class Bookkeeping:
    services: Services

    @activity.defn(name="perdure.begin")
    async def begin(self, input: TurnInput) -> Beginning:
        async with attempting() as turn_id:
            services = self.services
            if not is_id(turn_id):
                raise InvalidRequest("A turn's workflow id must be at most 200 characters, with no '/'.")
            request = TurnRequest.model_validate(input.model_dump(exclude={"progress"}))
            beginning = await services.store.write(admission.begin, services.route, turn_id, request, services.planner)
            beginning.progress.searchable = services.searchable
            logs.bind(conversation_id=beginning.progress.conversation_id)
            logger.info("The turn has begun.")
            return beginning

    @activity.defn(name="perdure.claim")
    async def claim(self) -> bool:
        async with attempting() as turn_id:
            return await self.services.store.write(line.claim, turn_id)

    @activity.defn(name="perdure.pause")
    async def pause(self, why: Pause) -> None:
        async with attempting() as turn_id:
            logs.bind(conversation_id=await self.services.store.write(line.pause, turn_id, why))
            logger.info("The turn is paused: %s. %s", why.reason, why.error or "")

    @activity.defn(name="perdure.ask_approval")
    async def ask_approval(self, key: str, answer: ApproveSignal | None) -> bool:
        async with attempting() as turn_id:
            return await self.services.store.write(approvals.ask, turn_id, key, answer)

    @activity.defn(name="perdure.nap")
    async def nap(self, key: str) -> CallResult | float:
        async with attempting() as turn_id:
            return await self.services.store.write(receipts.nap, turn_id, key)

    @activity.defn(name="perdure.delegate")
    async def delegate(self, key: str) -> CallResult | Child:
        async with attempting() as turn_id:
            return await self.services.store.write(delegation.delegate, turn_id, key)

    @activity.defn(name="perdure.steer")
    async def steer(self, steer: Steer) -> None:
        async with attempting() as turn_id:
            try:
                text = TypeAdapter(UserText).validate_python(steer.message)
            except ValidationError as error:
                raise InvalidRequest(f"The message {explain(error)}.") from None
            await self.services.store.write(steering.send, turn_id, f"signal-{steer.id}", text, bounded=False)

    @activity.defn(name="perdure.end")
    async def end(self, how: Ending) -> Outcome:
        async with attempting() as turn_id:
            outcome = await self.services.store.write(ending.end, turn_id, how)
            logs.bind(conversation_id=outcome.conversation_id)
            logger.info("The turn has ended: %s. %s", outcome.end_reason, outcome.error or "")
            return outcome
