"""Reading a batch's items from CSV or JSON lines. What is wrong is named with its line, before anything starts."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import JsonValue, ValidationError

from perdure import templates
from perdure.attachments import Attachment, prepare
from perdure.errors import InvalidRequest, PerdureError, TooLarge, explain
from perdure.text import headline
from perdure.types.batches import MAX_BYTES, MAX_ITEMS, Item
from perdure.types.requests import MAX_MESSAGE_BYTES

Row = tuple[int, dict[str, JsonValue]]
"""A line's number, and its fields."""

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_THE_HEADER = 20


class _Bad(Exception):
    """A line's number, and what is wrong there."""


def read_items(data: bytes, name: str, folder: Path, template: str, id_field: str | None) -> list[Item]:
    """Make an item of each row. An attachment's path is from `folder`."""
    if len(data) > MAX_BYTES:
        raise TooLarge(f"{name} is over the limit of {MAX_BYTES // 1024**2} MiB. Split it.")
    needed = [*templates.fields(template), *filter(None, [id_field])]
    items, lines = list[Item](), dict[str | None, int]()
    try:
        text = _decode(data)
        for line, row in _json_rows(text) if text.lstrip().startswith(("{", "[")) else _csv_rows(text, needed):
            items.append(item := _item(line, row, folder, template, id_field))
            if item.id and lines.setdefault(item.id, line) != line:
                raise _Bad(line, f"the id {item.id!r} is also that of line {lines[item.id]}. Each row needs its own")
            if len(items) > MAX_ITEMS:
                raise TooLarge(f"{name} is over the limit of {MAX_ITEMS:,} rows. Split it.")
    except _Bad as bad:
        raise InvalidRequest(f"{name}, line {bad.args[0]}: {bad.args[1].removesuffix('.')}.") from None
    if not items:
        raise InvalidRequest(f"{name} has no rows.")
    return items


def _decode(data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise _Bad(line, "this is not UTF-8. Save the file as UTF-8, which Excel calls CSV UTF-8") from None
    return unicodedata.normalize("NFC", text)


def _item(line: int, row: dict[str, JsonValue], folder: Path, template: str, id_field: str | None) -> Item:
    try:
        id = id_field and templates.fill("{id}", lambda _: templates.lookup(row, id_field)).strip()
    except templates.Blank:
        raise _Bad(line, f"{id_field!r} is blank or missing, and it is the row's id") from None
    try:
        given = row.get("metadata") or {}
        filled = {name: value for name, value in row.items() if value != ""}
        columns = {name.partition(".")[2]: value for name, value in filled.items() if name.startswith("metadata.")}
        metadata = json.loads(given) if isinstance(given, str) else given
        named = row.get("attachments") or []
        paths = map(str, named) if isinstance(named, list) else str(named).replace("\n", ";").split(";")
        fields = {
            "message": templates.fill(template, lambda field: templates.lookup(row, field)),
            "metadata": metadata | columns if isinstance(metadata, dict) else metadata,
            "attachments": [prepare(Attachment.read(folder / each.strip())) for each in paths if each.strip()],
        }
        return Item.model_validate(fields | {"id": id})
    except templates.Blank as blank:
        raise _Bad(line, f"{str(blank)!r} is blank or missing. If it may be, write {{{blank}?}} in --message") from None
    except ValidationError as error:
        raise _Bad(line, explain(error)) from None
    except json.JSONDecodeError:
        raise _Bad(line, "`metadata` must be a JSON object. Or give it as columns named metadata.NAME") from None
    except PerdureError as error:
        raise _Bad(line, str(error)) from None


def _json_rows(text: str) -> Iterator[Row]:
    """Objects may stand on several lines, or in one list."""
    decoder, at, line, text = json.JSONDecoder(), 0, 1, text.rstrip()
    if text.lstrip().startswith("[") and text.endswith("]"):
        text = text[:-1].replace("[", " ", 1).rstrip()
    while at < len(text):
        end = at + 1
        if not (text[at].isspace() or text[at] == ","):
            try:
                row, end = decoder.raw_decode(text, at)
            except (json.JSONDecodeError, RecursionError) as error:
                raise _Bad(line, f"this is not JSON: {getattr(error, 'msg', 'it is nested too deeply')}") from None
            if not isinstance(row, dict):
                raise _Bad(line, """each row must be an object, such as {"message": "…"}""")
            yield line, row
        at, line = end, line + text.count("\n", at, end)


def _csv_rows(text: str, needed: Sequence[str]) -> Iterator[Row]:
    """The header is the first row with the columns that are needed. That also tells which delimiter is meant."""
    found = [
        (-sum(_key(each) in present for each in needed), line, -len(cells), delimiter, cells)
        for delimiter in _DELIMITERS
        for (line, cells), _ in zip(
            _records(text, delimiter, strict=False), range(_ROWS_ABOVE_THE_HEADER), strict=False
        )
        if (present := set(map(_key, cells)))
    ]
    if not found:
        return
    _, first, _, delimiter, header = min(found)
    keys = [*map(_key, header)]
    for name in needed:
        if (times := keys.count(_key(name))) != 1:
            columns = headline(", ".join(header), 300)
            raise _Bad(first, f"there {'are several columns' if times else 'is no column'} {name!r}. It has: {columns}")
    for line, cells in _records(text, delimiter, strict=True):
        if line > first and cells != header:
            if len(cells) > len(header):
                problem = f"it has {len(cells)} cells, and the header {len(header)}"
                raise _Bad(line, f"{problem}. Put quotes around a cell that holds {delimiter!r}")
            row: dict[str, JsonValue] = dict(zip(header, cells, strict=False))
            by_key = dict(zip(keys, cells, strict=False))
            yield line, row | {name: by_key.get(_key(name)) for name in (*needed, "attachments", "metadata")}


def _records(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with its first line, and without the empty cells at its end."""
    csv.field_size_limit(2 * MAX_MESSAGE_BYTES)
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for record in reader:
            cells = [each.strip() for each in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise _Bad(line, f"""{error}. Close each quote, and write a quote inside a cell as "" """.strip()) from None


def _key(column: str) -> str:
    return " ".join(column.replace("_", " ").casefold().split())
