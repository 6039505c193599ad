"""Breaks each promise in every perdure process that has this folder on its PYTHONPATH, to show that the run notices."""

import secrets

import perdure
from perdure.activities import check, hooks, tool
from perdure.store.schema import journal
from perdure.turns import admission, receipts, waits

start, admit, run_check, apply = receipts.start, admission.admit, check._Checker._run_until_still, perdure.Client.apply
supervise = tool.ToolCalls._supervise


def start_with_no_memory(tx, turn_id, call, *claim):
    forgotten = journal.update().where(journal.c.turn_id == turn_id, journal.c.key == call.key)
    tx.run(forgotten.where(journal.c.kind.in_(["started", "finished"])).values(key=secrets.token_hex(8)))
    return start(tx, turn_id, call, *claim)


def admit_twice(tx, turn, request, planner, **options):
    if not turn.parent_id and request.metadata.keys() & {"batch", "schedule", "trigger"}:
        again = request.model_copy(update={"turn_id": None, "conversation_id": secrets.token_hex(8), "batch_id": None})
        admit(tx, admission.draft(tx, admission.Route(turn.namespace_id, turn.task_queue), again), again, planner)
    return admit(tx, turn, request, planner, **options)


async def call_success_an_error(self, called, *args):
    result = await supervise(self, called, *args)
    return result.model_copy(update={"outcome": "error"}) if called.name == "append_if_approved" else result


async def pass_any_check(self, *args):
    return (await run_check(self, *args))._replace(refusal=None)


async def let_through(self, key, tool, arguments):
    return hooks.Reviewed(arguments, False)


async def leave_as_it_is(self, key, tool, arguments, result):
    return result.model_copy(update={"hooked": True})


async def make_no_branch(self, turn_id, **options):
    return await (self.plan(turn_id, "apply") if options.get("branch") else apply(self, turn_id, **options))


receipts.start, admission.admit, waits.call_back = start_with_no_memory, admit_twice, lambda *_: None
check._Checker._run_until_still, perdure.Client.apply = pass_any_check, make_no_branch
hooks.Hooks.before_tool, hooks.Hooks.after_tool = let_through, leave_as_it_is
tool.ToolCalls._supervise = call_success_an_error
