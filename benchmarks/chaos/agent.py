"""The model's side. Every reply has a serial number in its text, so it can be traced wherever it ends up."""

import hashlib
import re
import time
from typing import NamedTuple

from tests.scripted_model import calls, fail, say


class Asked(NamedTuple):
    request: str
    at: float


class Agent:
    def __init__(self, chance):
        self.asked: list[Asked] = []
        """By serial number."""
        self._chance = chance

    def respond(self, request):
        chance, serial, scope = self._chance, len(self.asked), request.headers["x-session-affinity"]
        self.asked.append(Asked(scope + hashlib.sha256(request.raw).hexdigest(), time.time()))
        text = f"This is reply-{serial} speaking, a few words at a time."
        if "tools" not in request.body:
            return say("The story so far.", delay=0.05)
        if chance.random() < 0.05:
            return chance.choice([fail(503), say(text, cut=True, delay=0.03)])
        is_child = not scope.startswith("user-")
        if chance.random() < (0.5 if is_child else 0.2):
            return say(text, reasoning="Nearly there.", delay=0.03)
        wanted = [self._call(f"entry-{serial}-{n}", is_child) for n in range(chance.randint(1, 2))]
        return calls(*wanted, text=text, delay=0.03)

    def _call(self, entry, is_child):
        weighted = [
            (6, ("append", {"entry": entry})),
            (1, ("append_if_approved", {"entry": entry})),
            (3, ("shell", {"command": f"echo {entry} >> ledger; sleep 0.6; echo appended {entry}"})),
            (2, ("put", {"entry": entry})),
            (4, ("look", {"entry": entry})),
            (1, ("sleep", {"seconds": 1})),
            (0 if is_child else 1, ("delegate", {"task": "Help out."})),
        ]
        return self._chance.choices([call for _, call in weighted], [weight for weight, _ in weighted])[0]


def serials(text):
    return [int(serial) for serial in re.findall(r"reply-(\d+) speaking", text)]
