"""Full-text search of what the user and the model said: FTS5 on SQLite, and a GIN index on PostgreSQL.

Words are found here and not by the database, whose idea of a letter and of its case depends on its build and its
locale. A message's row has its words, and the database keeps the index in step with the rows. A change to
what a word is, or to the index, needs a migration.
"""

import re
import unicodedata
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Text,
    and_,
    cast,
    column,
    delete,
    false,
    func,
    literal,
    literal_column,
    null,
    select,
    table,
    true,
)
from sqlalchemy.dialects.postgresql import TSQUERY

from perdure.store.schema import counters, messages

LONGEST_WORD = 40
MOST_WORDS = 5000
"""Different ones, of one message. They keep it within what a `tsvector` holds."""
MOST_SOUGHT = 32
PAGES_AT_ONCE = 200
"""How much of SQLite's index one write may rewrite: under a megabyte."""

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
"""Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean, in which a word need not stand between spaces."""
_RUNS = re.compile(rf"([{_UNSPACED}]+)|([^\s\x00-\x2f\x3a-\x40\x5b-\x60\x7b-\x7f{_UNSPACED}]+)")
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u065f\ufe00-\ufe0f]")
_VECTOR = "array_to_tsvector(string_to_array(words, ' '))"
_CREATE = {
    "postgresql": [f"CREATE INDEX search ON messages USING gin ({_VECTOR}) WHERE words IS NOT NULL"],
    # A VACUUM may renumber the messages, so the index names them by hash.
    "sqlite": [
        "CREATE VIRTUAL TABLE search USING fts5"
        "(words, hash, tree UNINDEXED, tokenize=ascii, detail=column, columnsize=0)",
        "CREATE TRIGGER search_add AFTER INSERT ON messages WHEN new.words IS NOT NULL BEGIN "
        "INSERT INTO search VALUES (new.words, new.hash, new.tree); END",
        "CREATE TRIGGER search_remove AFTER DELETE ON messages WHEN old.words IS NOT NULL BEGIN "
        """DELETE FROM search WHERE search MATCH 'hash:"' || old.hash || '"'; """
        "INSERT OR REPLACE INTO counters VALUES ('search has deletions', random()); END",
        "INSERT INTO search SELECT words, hash, tree FROM messages WHERE words IS NOT NULL",
    ],
}
_SEARCH = table("search", column("search"), column("tree"))


def create(connection: Connection) -> None:
    for statement in _CREATE[connection.dialect.name]:
        connection.exec_driver_sql(statement)


async def scrub(write: Callable[[Callable[[Connection], Any]], Awaitable[Any]]) -> None:
    """Rewrite SQLite's index, which keeps a deleted message's words until its part is next merged.

    That takes as long as the index is large, so it is done in short writes, between which the turns have theirs.
    """
    is_mark = counters.c.name == "search has deletions"
    if (mark := await write(lambda connection: connection.scalar(select(counters.c.value).where(is_mark)))) is None:
        return
    pages = -PAGES_AT_ONCE  # a negative number begins a merge of all the parts, and a positive one carries it on
    while await write(partial(_merge, pages)):
        pages = PAGES_AT_ONCE
    # A deletion meanwhile has made a new mark, which stays.
    await write(lambda connection: connection.execute(delete(counters).where(is_mark, counters.c.value == mark)))


def _merge(pages: int, connection: Connection) -> bool:
    """Return whether there was anything to merge. FTS5 says so only by the count of changes."""
    before: int = connection.scalar(select(func.total_changes()))
    connection.exec_driver_sql("INSERT INTO search (search, rank) VALUES ('merge', ?)", (pages,))
    return bool(connection.scalar(select(func.total_changes())) - before >= 2)


def words_of(role: str, content: str) -> str | None:
    """Give what the index has of a message. A tool's result is not searched."""
    return None if role == "tool" else " ".join([*dict.fromkeys(_words(content))][:MOST_WORDS]) or None


def mentions(tree: ColumnElement[str], text: str, *, is_postgres: bool) -> ColumnElement[bool]:
    """Test whether each word of `text` begins some word in the tree's messages."""
    sought = _sought(text)
    return and_(*(tree.in_(_trees(word, is_postgres)) for word in sought)) if sought else false()


def said_in(id: ColumnElement[str], heads: Select[*tuple[Any, ...]], text: str) -> ColumnElement[bool]:
    """Test the same of one history. It walks those of all the `heads`, each an `id` and a `hash`, so give it few."""
    said, m = heads.add_columns(cast(null(), Text).label("words")).correlate(None).cte(recursive=True), messages.c
    said = said.union_all(select(said.c.id, func.coalesce(m.parent, m.replaces), m.words).where(m.hash == said.c.hash))
    found = (select(said.c.id).where((" " + said.c.words).contains(f" {word}")) for word in _sought(text))
    return and_(true(), *map(id.in_, found))


def _sought(text: str) -> list[str]:
    return [*dict.fromkeys(_words(text))][:MOST_SOUGHT]


def _trees(word: str, is_postgres: bool) -> Any:
    """No word has a quote or a backslash, so none can be taken for the query's syntax."""
    if not is_postgres:
        return select(_SEARCH.c.tree).where(_SEARCH.c.search.match(f'words:"{word}"*'))
    has_it = literal_column(_VECTOR).bool_op("@@")(cast(literal(f"'{word}':*"), TSQUERY))
    return select(messages.c.tree).where(messages.c.words.is_not(None), has_it)


def _words(text: str) -> Iterator[str]:
    """Split a text into words, with no case or accent. An unspaced script gives each character with its next."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
        text = re.sub(r"[^\w\x00-\x7f]", lambda found: found[0] if _is_mark(found[0]) else " ", text)
    for unspaced, word in _RUNS.findall(text.casefold()):
        yield from (unspaced[at : at + 2] for at in range(len(unspaced))) if unspaced else [word[:LONGEST_WORD]]


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")
