import pytest

from perdure.provider import Ask, Endpoint
from perdure.settings import Settings
from perdure.types.messages import Message
from tests.scripted_model import ScriptedModel


class Wire:
    """An endpoint, the scripted model behind it, and the deltas that came from it."""

    def __init__(self, model, **settings):
        self.model = model
        self.deltas = []
        settings = Settings(**{"model": "scripted", "base_url": model.url, **settings})
        self.endpoint = Endpoint(settings, settings.base_url)

    async def ask(self, *responses, messages=None, scope="scope", name="scripted", system="Be brief.", tools=()):
        if responses:
            self.model.script(*responses)
        self.deltas.clear()
        transcript = self.endpoint.encode(messages or [Message(role="user", content="Hi")], None)
        return await self.endpoint.ask(Ask(name, system, transcript, tools, scope), self.deltas.append)

    def streamed(self, kind):
        return "".join(delta.text for delta in self.deltas if delta.kind == kind)

    @property
    def request(self):
        return self.model.requests[-1]


@pytest.fixture
async def connect():
    wires = []
    with ScriptedModel() as model:

        def connect(**settings):
            wires.append(Wire(model, **settings))
            return wires[-1]

        yield connect
        for wire in wires:
            await wire.endpoint.aclose()


@pytest.fixture
def wire(connect):
    return connect()
