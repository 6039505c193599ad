"""What a model may have meant by a path or a glob."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterable
from fnmatch import translate

import bracex

from perdure.tools.base import ToolError

_NOT_A_PATH = re.compile(r"""^\s|\s$|[\n\\]|^(["'`]).*\1$|^\w+://|^([A-Za-z]:|~[\w.-]+|\$[A-Z_]+|\$\{\w+\}|%\w+%)/""")


def is_garbled(path: str) -> bool:
    """Whether it has quotes, a variable, a scheme, a drive or a backslash, which something else would have resolved."""
    return bool(_NOT_A_PATH.search(path))


def folded(name: str) -> str:
    """The same for names that look the same, but for their case."""
    return unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'")


def nearest(path: str, names: Iterable[str]) -> list[str]:
    """Up to three of `names` whose last part is most like that of `path`, the likeliest first."""
    wanted = re.sub(r"(:\d+)+$", "", folded(path[-500:]).replace("\\", "/").strip("\"'`@ \t\r\n")).rstrip("/")
    by_last_part: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        by_last_part.setdefault(folded(name).rpartition("/")[2], []).append(name)
    last = wanted.rpartition("/")[2]
    alike = [last] if last in by_last_part else difflib.get_close_matches(last, by_last_part, cutoff=0.75)
    alike = alike or [part for part in by_last_part if part.rpartition(".")[0] == (last.rpartition(".")[0] or last)]
    found = [name for part in alike for name in by_last_part[part]]
    return sorted(found, key=lambda name: -difflib.SequenceMatcher(None, wanted, folded(name)).ratio())[:3]


def matcher(glob: str | None) -> Callable[[str], bool]:
    """A glob matches at any depth, and a folder stands for its files. It may have {a,b}, commas and a leading !."""
    if not glob:
        return lambda name: True
    try:
        # In fnmatch a * also crosses folders, so all that **/ adds is that it may stand for none.
        globs = [each.strip() for each in bracex.expand("{" + glob.replace("**/", "{,*/}") + ",}", limit=1000)]
    except (bracex.ExpansionLimitException, RecursionError):
        raise ToolError("The glob stands for more than 1,000 patterns. Use fewer braces.") from None
    wanted = _regex([each for each in globs if each and not each.startswith("!")] or ["*"], glob)
    unwanted = _regex([each[1:] for each in globs if each.startswith("!")], glob)
    return lambda name: bool(wanted.match(f"/{name}/") and not unwanted.match(f"/{name}/"))


def _regex(globs: list[str], whole: str) -> re.Pattern[str]:
    # Brackets and commas are also tried as they stand, for a name such as app/[id]/page.tsx.
    plain = [each.removeprefix("./").strip("/") for each in [*globs, whole] if globs]
    forms = {form for each in plain for form in (each, each.replace("[", "[[]"))}
    return re.compile("|".join(translate(f"*/{form}/*") for form in forms) or "(?!)")
