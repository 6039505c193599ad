"""People who start turns over HTTP, follow them through every fault, and approve what they are asked."""

import asyncio
import itertools
import json
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
from httpx_sse import aconnect_sse

from benchmarks.rig import HEADERS

TURNS_A_CONVERSATION = 3


@dataclass
class Story:
    """What one user knows of one turn."""

    id: str
    conversation_id: str
    heard: list[tuple[int, dict]] = field(default_factory=list)
    asked_to_stop: bool = False
    steering: dict[str, bool] = field(default_factory=dict)
    """Each message, and whether its receipt was acknowledged."""

    @property
    def is_over(self):
        return bool(self.heard) and self.heard[-1][1]["type"] in ("RUN_FINISHED", "RUN_ERROR")


class Users:
    def __init__(self, urls):
        self.stories: list[Story] = []
        self.leaving = False
        self.http = httpx.AsyncClient(headers=HEADERS, timeout=30, trust_env=False)
        self._urls = itertools.cycle(urls)

    async def work(self, user):
        for n in itertools.count():
            if self.leaving:
                return
            story = Story(f"turn-{user}-{n}", f"user-{user}-{n // TURNS_A_CONVERSATION}")
            request = {"message": f"Do {story.id}.", "turn_id": story.id, "conversation_id": story.conversation_id}
            (await self.insist("POST", "/v1/turns", json=request)).raise_for_status()
            self.stories.append(story)
            while not story.is_over:
                with suppress(httpx.HTTPError):
                    await self._follow(story)
                await asyncio.sleep(0.2)

    async def attempt(self, method, path, **options):
        """None if no server could say how it went."""
        with suppress(httpx.TransportError):
            response = await self.http.request(method, next(self._urls) + path, **options)
            if response.status_code != 503:
                assert response.status_code < 500, response.text
                return response
        return None

    async def insist(self, method, path, **options):
        while (response := await self.attempt(method, path, **options)) is None:
            await asyncio.sleep(0.3)
        return response

    async def everything(self, path, **filters):
        page = (await self.insist("GET", path, params=filters)).json()
        return page["items"] + (
            await self.everything(path, **filters | {"after": page["next"]}) if page["next"] else []
        )

    async def events(self, turn_id, after=0):
        url, headers = f"{next(self._urls)}/v1/turns/{turn_id}/events", {"Last-Event-ID": str(after)}
        async with aconnect_sse(self.http, "GET", url, headers=headers) as source:
            source.response.raise_for_status()
            async for event in source.aiter_sse():
                if event.data:
                    yield int(event.id), json.loads(event.data)

    async def attend(self):
        """Resume and approve whatever waits for a person, including turns that late steering made."""
        for turn in await self.everything("/v1/turns", status=["paused", "waiting"]):
            if turn["status"] == "paused":
                await self.attempt("POST", f"/v1/turns/{turn['id']}/resume")
            for approval in turn["approvals"]:
                await self._approve(turn["id"], approval["id"])

    async def _follow(self, story):
        async for id, event in self.events(story.id, story.heard[-1][0] if story.heard else 0):
            story.heard.append((id, event))
            if event.get("name") == "approval_requested":
                await self._approve(story.id, event["value"]["id"])

    async def _approve(self, turn_id, approval_id):
        await self.attempt("POST", f"/v1/turns/{turn_id}/approvals/{approval_id}", json={"approved": True})
