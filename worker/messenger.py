"""Delivers changes to their outlets, beside the turns and never in their way. Every worker takes a share."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress

from perdure.errors import Unavailable
from perdure.settings import Settings
from perdure.store import Store, deliveries
from perdure.store.deliveries import Delivery
from perdure.text import clean, headline, redact
from perdure.tools.base import describe
from perdure.worker import outlets

LOOK_EVERY = 0.5
AT_ONCE = 16
LAST_CALL = 3
"""Seconds that a leaving worker gives to what is due, such as the ending of the turn that it has just run."""
GIVE_UP_AFTER = 3 * 86_400

logger = logging.getLogger(__name__)


class Messenger:
    def __init__(self, store: Store, settings_of: Callable[[str | None], Settings]) -> None:
        self._store, self._settings_of = store, settings_of
        self._sending: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        while True:
            try:
                await self._send_due()
            except Unavailable as error:
                logger.debug("Deliveries wait for the store: %s", error)
            except Exception:
                logger.exception("A round of deliveries failed.")
            if self._sending:
                await asyncio.wait(self._sending, timeout=LOOK_EVERY, return_when=asyncio.FIRST_COMPLETED)
            else:
                await asyncio.sleep(LOOK_EVERY)

    async def finish(self) -> None:
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(LAST_CALL):
                await self._send_due()
                while self._sending:
                    await asyncio.wait(self._sending)
                    await self._send_due()
        for task in self._sending:
            task.cancel()
        await asyncio.gather(*self._sending, return_exceptions=True)

    async def _send_due(self) -> None:
        self._sending = {task for task in self._sending if not task.done()}
        if (room := AT_ONCE - len(self._sending)) and await self._store.read(deliveries.any_due):
            claimed = await self._store.write(deliveries.claim, room, outlets.TIMEOUT + 5)
            self._sending |= {asyncio.create_task(self._send(each)) for each in claimed}

    async def _send(self, delivery: Delivery) -> None:
        change = delivery.change
        with suppress(Unavailable):  # the lease runs out, and it is sent again
            if (error := await self._attempt(delivery)) is None:
                await self._store.write(deliveries.finish, delivery)
                return
            age = time.time() - change.created_at.timestamp()
            if age > GIVE_UP_AFTER and delivery.attempts >= 10:
                logger.error("Change %s never reached %s, and is given up. %s", change.id, delivery.outlet, error)
                await self._store.write(deliveries.finish, delivery)
                return
            level = logging.WARNING if delivery.attempts == 1 else logging.DEBUG
            logger.log(level, "Change %s did not reach %s, and will be retried. %s", change.id, delivery.outlet, error)
            delay = min(1.5 ** min(delivery.attempts - 1, 20), 600) * random.uniform(0.8, 1)
            await self._store.write(deliveries.postpone, delivery, delay, error)

    async def _attempt(self, delivery: Delivery) -> str | None:
        settings = self._settings_of(None)
        try:
            settings = self._settings_of(delivery.origin)
            async with asyncio.timeout(outlets.TIMEOUT):
                outlet = outlets.notify if delivery.outlet == "notify" else outlets.webhook
                error = await outlet(delivery.change, settings)
        except TimeoutError:
            error = f"It took more than {outlets.TIMEOUT} s."
        except Exception as cause:  # whatever it was, `status` must show it
            error = describe(cause)
        return error and headline(redact(clean(error), settings.secrets), 300)
