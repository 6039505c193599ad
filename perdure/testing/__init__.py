"""Test your agents with no key: the real workflow, on a real Temporal, against a model that says what you script.

Installing perdure gives pytest the fixture `harness`.
"""

from perdure.testing.harness import Harness
from perdure.testing.model import Request, Response, ScriptedModel, answer, call, calls, fail, say

__all__ = ["Harness", "Request", "Response", "ScriptedModel", "answer", "call", "calls", "fail", "say"]
