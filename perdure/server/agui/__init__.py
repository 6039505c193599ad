"""POST /ag-ui. A thread is a conversation, and a run is a stretch of a turn's log, up to its end or an interrupt.

The server keeps nothing between runs: a turn's id comes from its user message, and an interrupt's id holds the place
in the log. So any server can take the next run, and a run that is sent again starts no second turn.
"""

from typing import Annotated

from ag_ui.core import RunAgentInput
from fastapi import APIRouter, Body

from perdure.server.agui import arrival, run
from perdure.server.parameters import Perdure
from perdure.server.streaming import STREAMS, EventStream

_EXAMPLE = {"threadId": "hello", "runId": "1", "messages": [{"id": "1", "role": "user", "content": "Say hello."}]}

router = APIRouter(tags=["protocols"])


@router.post("/ag-ui", response_class=EventStream, responses=STREAMS)
async def run_agent(
    client: Perdure, body: Annotated[RunAgentInput, Body(examples=[_EXAMPLE])], agent: str | None = None
) -> EventStream:
    """One AG-UI run. It takes the thread's new user messages, and the answers in `resume`."""
    stretches = await arrival.take(client, body, agent)
    return EventStream(run.frames(client, body, stretches), run.excuse, {"X-Turn-Id": stretches[-1].turn_id})
