"""`perdure conversations`."""

import sys
from typing import Annotated

from cyclopts import App, Parameter

from perdure.cli import hosting, rendering, screen
from perdure.cli.hosting import Signals
from perdure.cli.options import FIRST_PAGE, ConversationId, Json, Paging
from perdure.cli.run import follow
from perdure.cli.screen import Prose
from perdure.text import headline
from perdure.types.conversations import ConversationSummary
from perdure.types.messages import Message

app = App(name="conversations")

Context = Annotated[bool, Parameter(help="Only what the model now sees, with summaries for older messages.")]


@app.command(name="list", sort_key=1)
async def list_(
    *,
    source: Annotated[str | None, Parameter(help="Only those from this source, such as `cli` or `api`.")] = None,
    paging: Paging = FIRST_PAGE,
    json: Json = False,
) -> None:
    """List conversations, newest first."""
    async with hosting.connect() as client:
        page = await client.conversations(source=source, limit=paging.limit, after=paging.after)
    columns: screen.Columns[ConversationSummary] = {
        "CONVERSATION": lambda each: each.id,
        "SOURCE": lambda each: each.source,
        "REVISION": lambda each: each.revision,
        "IDLE": lambda each: screen.age(each.updated_at),
        "TITLE": lambda each: each.title,
    }
    screen.listing(page, json, columns, "No conversations match.")


@app.command(sort_key=2)
async def show(conversation: ConversationId, /, *, context: Context = False, json: Json = False) -> None:
    """Show a conversation's messages. Tool results are shortened; `export` has them whole."""
    async with hosting.connect() as client:
        found = await client.conversation(conversation, context=context)
    if json:
        screen.as_json(found)
        return
    screen.fields(
        {
            "conversation": found.id,
            "revision": str(found.revision),
            "source": found.source,
            "parent": found.parent_id,
            "continued in": found.continued_in,
            "cache scope": found.cache_scope,
        }
    )
    for message in found.messages:
        _print(message)


@app.command(sort_key=3)
async def fork(
    conversation: ConversationId,
    /,
    *,
    into: Annotated[str | None, Parameter(help="The id of the new conversation.")] = None,
    json: Json = False,
) -> None:
    """Make a new conversation with the same messages so far, and print its id."""
    async with hosting.connect() as client:
        forked = await client.fork(conversation, into=into)
    screen.report(forked, json, forked.id)


@app.command(sort_key=4)
async def compact(
    conversation: ConversationId,
    /,
    *,
    into: Annotated[str | None, Parameter(help="End the conversation, and continue it under this id.")] = None,
    json: Json = False,
) -> int:
    """Have the model summarise the older messages. All of them can still be read and exported.

    If no worker is running, its turn stays queued for `turns attach`.
    """
    async with hosting.connect() as client:
        turn = await client.compact(conversation, into=into)
        if not await hosting.warn_if_no_worker(client, turn.id):
            return await follow(client, turn, Signals(), json=json)
    if json:
        screen.as_json(turn)
    return 0


@app.command(sort_key=5)
async def export(conversation: ConversationId, /, *, context: Context = False) -> None:
    """Print a conversation as chat/completions JSON."""
    async with hosting.connect() as client:
        found = await client.conversation(conversation, context=context)
    screen.as_json(found.model_dump(mode="json", include={"messages"}))


@app.command(sort_key=6)
async def delete(conversation: ConversationId, /) -> None:
    """Delete a conversation, its turns and their histories, for good. Its forks keep what they share."""
    async with hosting.connect() as client:
        await client.delete_conversation(conversation)
    screen.result("Deleted.")


def _print(message: Message) -> None:
    out = screen.out
    if message.role == "user":
        out.print(screen.text("\n>", "bold cyan"), screen.text(message.content, "bold"), soft_wrap=True)
        for file in message.attachments or ():
            out.print(screen.text(f"  attached: {file.name}", "dim"))
    elif message.role == "tool":
        out.print(screen.text(f"  {headline(message.content, 160)}", "dim"), no_wrap=True, overflow="ellipsis")
    elif message.content and sys.stdout.isatty():
        out.print(Prose(message.content))
    elif message.content:
        screen.result(message.content)
    for call in message.tool_calls or []:
        out.print(
            screen.text("●", "cyan"), rendering.call_line(call.function.name, call.function.arguments), soft_wrap=True
        )
