"""What the scripted model says in the timed benchmarks. It answers at once, from the request alone."""

import json
import re

from tests.scripted_model import call, plain, say


def task(steps, size=16):
    """A turn of `steps` model calls. Each but the last asks for one tool call, whose result has `size` bytes."""
    return f"steps={steps} size={size}"


def respond(request):
    if b'"tools":' not in request.raw:
        return say("The story so far.")
    if b"Wait for an approval, please." in request.raw:
        return call("guarded")
    steps, size = map(int, re.search(rb"steps=(\d+) size=(\d+)", request.raw).groups())
    done = step_of(request)
    arguments = {"n": done + 1, "size": size}
    if re.search(rb'"stream": ?true', request.raw):
        return call("fetch", **arguments) if done + 1 < steps else say("Done.")
    function = {"name": "fetch", "arguments": json.dumps(arguments)}
    tool_calls = [{"id": f"call_{done}", "type": "function", "function": function}]
    return plain(None, "tool_calls", tool_calls=tool_calls) if done + 1 < steps else plain("Done.")


def step_of(request):
    """How many steps are done: the number in the newest call."""
    newest = re.match(rb'\\"n\\": ?(\d+)', request.raw[request.raw.rfind(b'\\"n\\"') :])
    return int(newest[1]) if newest else 0
