"""`perdure.testing`'s scripted model, which here also speaks the other two APIs, checks requests and sends oddities.

with ScriptedModel() as model:
    model.script(call("read_file", path="a.txt"), say("It says hello."))
    ...  # point perdure at model.url
    assert model.requests[1].messages[-1]["role"] == "tool"
"""

import json
from dataclasses import replace

from perdure import testing
from perdure.testing.model import DONE, Response, Said, answer, call, calls, chunk, event, fail, say, words
from tests.scripted_apis import SPELLERS

__all__ = [
    "DONE",
    "Response",
    "ScriptedModel",
    "answer",
    "call",
    "calls",
    "chunk",
    "event",
    "fail",
    "plain",
    "raw",
    "say",
]


def plain(text="", finish="stop", **fields):
    """A whole answer as JSON, as from an endpoint that ignores `stream`. `fields` go into the message."""

    def ending(request):
        choice = {"index": 0, "message": {"role": "assistant", "content": text, **fields}, "finish_reason": finish}
        head = {"id": "scripted", "object": "chat.completion", "created": 1, "model": "scripted"}
        usage = Said([], words(text or ""), [], finish, None, 0).usage(request)
        return json.dumps({**head, "choices": [choice], "usage": usage}).encode()

    return Response(ending=ending, headers={"content-type": "application/json"})


def raw(*pieces, **pacing):
    """A stream of exactly these pieces: bytes as they are, and anything else as one JSON event."""
    return Response([piece if isinstance(piece, bytes) else event(piece) for piece in pieces], **pacing)


class ScriptedModel(testing.ScriptedModel):
    def __init__(self, port=0):
        super().__init__(port)
        self.check = lambda request: None
        """Gives the response that refuses a request, or the reason for a 400, as `vendor_rules.broken` does."""
        self.refusals = []
        self.pages = {}
        """By path, the JSON or the response of each route that is not a model's."""
        self.fetched = []
        """The paths of the requests to such routes."""

    def _page(self, request):
        self.fetched.append(request.path)
        page = self.pages.get(request.path) or super()._page(request)
        return page if isinstance(page, Response) else fail(200, page)

    def _response_to(self, request):
        if refusal := self.check(request):
            self.refusals.append(refusal)
            return refusal if isinstance(refusal, Response) else fail(400, refusal)
        response = self.respond(request)
        if not response.said or request.api not in SPELLERS:
            return response
        opening, ending = SPELLERS[request.api](response.said, request)
        return replace(response, pieces=opening, ending=lambda request: b"".join(ending))
