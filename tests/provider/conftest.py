import pytest

from perdure.provider import Ask, Models
from perdure.settings import Settings
from perdure.types.messages import Message
from tests.scripted_model import ScriptedModel


class Wire:
    """An endpoint, the scripted model behind it, and the deltas that came from it."""

    def __init__(self, model, /, **settings):
        self.model = model
        self.deltas = []
        self.notices = []
        self.files = {}
        self.models = Models(Settings(**{"model": "scripted", "base_url": model.url, **settings}))

    async def ask(self, *responses, messages=None, scope="scope", name="scripted", system="Be brief.", tools=()):
        if responses:
            self.model.script(*responses)
        self.deltas.clear()
        self.notices.clear()
        messages = messages or [Message(role="user", content="Hi")]
        self.files |= {file.hash: file.data for each in messages for file in each.attachments or () if file.data}
        ask = Ask(name, system, messages, tools, scope, self._load)
        return await self.models.ask(ask, self.deltas.append, self.notices.append)

    async def _load(self, hash):
        return self.files.get(hash)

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
            await wire.models.aclose()


@pytest.fixture
def wire(connect):
    return connect()
