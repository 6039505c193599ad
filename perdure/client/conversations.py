"""Reading, copying, summarising and deleting conversations."""

from typing import Literal

from perdure.client.checks import checked_id, checking
from perdure.client.turns import Turns
from perdure.store import (
    admission,
    conversations,
    deletion,
    history,
)
from perdure.types.conversations import Conversation, ConversationFilter, ConversationSummary
from perdure.types.turns import (
    Page,
    Turn,
    new_id,
)


class Conversations(Turns):
    async def conversation(
        self, conversation_id: str, *, context: bool = False, limit: int | None = None, before: str | None = None
    ) -> Conversation:
        """With everything that was said or, with `context`, what the model now sees of it.

        `limit` gives only the newest messages, and that page's `earlier` is the `before` of the next.
        """
        if limit is None:
            return await self._store.read(conversations.get, conversation_id, context=context, before=before)
        page = await self._store.read(history.page, conversation_id, limit, context=context, before=before)
        linked = zip(page.ended, self._linked(*(each.turn for each in page.ended)), strict=True)
        return page.model_copy(update={"ended": [each.model_copy(update={"turn": turn}) for each, turn in linked]})

    async def conversations(
        self,
        *,
        source: str | None = None,
        search: str | None = None,
        delegated: bool = True,
        order: Literal["created", "activity"] = "created",
        limit: int = 50,
        after: str | None = None,
    ) -> Page[ConversationSummary]:
        """Newest first. `search` looks in titles, and in what the user and the model said."""
        with checking():
            wanted = ConversationFilter(source=source, search=search, delegated=delegated, order=order)
        return await self._store.read(conversations.page, wanted, limit, after)

    async def fork(self, conversation_id: str, *, into: str | None = None) -> Conversation:
        """A new conversation with the same messages so far."""
        return await self._store.write(conversations.fork, conversation_id, checked_id("into", into) or new_id())

    async def compact(self, conversation_id: str, *, into: str | None = None) -> Turn:
        """Start a turn that summarises the older messages. With `into`, the conversation ends and goes on there."""
        order = (await self._route(), conversation_id, checked_id("into", into), self._planner, self._save_origin())
        return await self.turn((await self._store.write(admission.compact, *order)).id)

    async def attachment(self, conversation_id: str, hash: str) -> bytes:
        """The bytes of a file that one of the conversation's messages names."""
        return await self._store.read(conversations.attachment, conversation_id, hash)

    async def delete_conversation(self, conversation_id: str) -> None:
        """Delete its text, less what a fork shares, with its turns. Their workflows' histories go soon after."""
        await self._store.write(deletion.delete_conversation, conversation_id)
        await self._janitor.clear_home()
        self._janitor.begin_on_histories()
