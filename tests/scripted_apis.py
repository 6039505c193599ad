"""What the scripted model says, as the events of the Responses and Messages APIs."""

import hashlib
import json


def signature(request, thought):
    """Only the same host and model, given the same words, make it again."""
    return hashlib.sha256(repr((request.headers["host"], request.body["model"], thought)).encode()).hexdigest()


def typed(type, **fields):
    return b"event: %b\ndata: %b\n\n" % (type.encode(), json.dumps({"type": type, **fields}).encode())


def _responses(said, request):
    events, items = [typed("response.created", response={"status": "in_progress", "output": []})], []

    def add(prefix, item, delta, pieces):
        place = {"output_index": len(items)}
        items.append({"id": f"{prefix}_{len(request.raw)}_{len(items)}", **item})
        events.append(typed("response.output_item.added", item={"type": item["type"]}, **place))
        events.extend(typed(f"response.{delta}.delta", delta=piece, **place) for piece in pieces)
        events.append(typed("response.output_item.done", item=items[-1], **place))

    if thought := "".join(said.reasoning):
        summary = [{"type": "summary_text", "text": thought}]
        item = {"type": "reasoning", "summary": summary, "encrypted_content": signature(request, thought)}
        add("rs", item, "reasoning_summary_text", said.reasoning)
    if said.text:
        content = [{"type": "output_text", "text": "".join(said.text), "annotations": []}]
        add("msg", {"type": "message", "role": "assistant", "content": content}, "output_text", said.text)
    for id, name, arguments in said.calls:
        item = {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}
        add("fc", item, "function_call_arguments", [arguments])
    usage = {
        "input_tokens": said.prompt(request),
        "input_tokens_details": {"cached_tokens": said.cached_tokens},
        "output_tokens": said.completion_tokens,
    }
    reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(said.finish)
    status = "incomplete" if reason else "completed"
    response = {"status": status, "incomplete_details": reason and {"reason": reason}, "output": items, "usage": usage}
    return events, [typed(f"response.{status}", response=response)]


def _messages(said, request):
    usage = {
        "input_tokens": said.prompt(request) - said.cached_tokens,
        "cache_read_input_tokens": said.cached_tokens,
        "output_tokens": 1,
    }
    blocks = []
    if thought := "".join(said.reasoning):
        deltas = [{"type": "thinking_delta", "thinking": word} for word in said.reasoning]
        deltas.append({"type": "signature_delta", "signature": signature(request, thought)})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if said.text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": word} for word in said.text]))
    for id, name, arguments in said.calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in (arguments[:3], arguments[3:])]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))
    events = [typed("message_start", message={"role": "assistant", "content": [], "usage": usage}), typed("ping")]
    for index, (block, deltas) in enumerate(blocks):
        events.append(typed("content_block_start", index=index, content_block=block))
        events += [typed("content_block_delta", index=index, delta=delta) for delta in deltas]
        events.append(typed("content_block_stop", index=index))
    reason = {"tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"}.get(
        said.finish, "end_turn"
    )
    end = typed("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": said.completion_tokens})
    return events, [end, typed("message_stop")]


SPELLERS = {"responses": _responses, "messages": _messages}
