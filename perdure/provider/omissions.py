"""What a request does without, so that no conversation gets the same rejection for ever.

A part is named by a mark: `reasoning`, `attachment HASH` or `field PATH`. The reply that was got without a part
carries its mark, so the transcript itself remembers, whichever worker reads it next. A mark on reasoning or an
attachment covers what came before it: new reasoning is sent, and a file that is attached again gets another try.
"""

import re
from collections.abc import Iterator, Sequence

from perdure.provider.asks import Ask, Model, Option
from perdure.types.events import Event, custom
from perdure.types.messages import AttachmentRef

MAX_FILES = 100
MAX_FILE_BYTES = 20 * 2**20
"""For one request: in base64, about the most that providers take."""

Omitted = dict[str, int]
"""For each mark, the position of the first message in which that part is sent again."""

REASONING = "reasoning"
_NAMES_REASONING = re.compile(
    r"signature|thinking\W{0,3} ?block|redacted_thinking|reasoning_details|\brs_|reasoning item|type \W?reasoning"
    "|invalid_encrypted_content|be decrypted",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile("image|vision|multimodal|media.type|pdf|document|file", re.IGNORECASE)
_MOST_TRIED_ALONE = 4


class Omissions:
    """The marks for one ask: those that the transcript has, and those that its rejections add."""

    def __init__(self, ask: Ask, model: Model, options: Sequence[Option], refused: set[str]) -> None:
        """`refused` has the marks of the fields that this model rejected in any conversation, and gains new ones."""
        self._ask, self._model, self._refused = ask, model, refused
        self._options = {_field_mark(option, ask): option for option in options}
        self._known: Omitted = dict.fromkeys(refused, 0)
        self._files: dict[str, list[AttachmentRef]] = {}
        """Those that are still sent, the newest last. One may be attached many times."""
        self._new_files: set[str] = set()
        self._read_transcript()
        self._sure = dict.fromkeys(self._surplus(), "One request cannot carry this many or such large attachments.")
        self._guess: dict[str, str] = {}
        self._guesses: Iterator[set[str]] | None = None

    @property
    def marks(self) -> dict[str, str]:
        """Those that are new, each with its reason."""
        return self._guess | self._sure

    @property
    def options(self) -> list[Option]:
        return [option for mark, option in self._options.items() if mark not in self._known | self.marks]

    @property
    def omitted(self) -> Omitted:
        parts = self._known | dict.fromkeys(self.marks, len(self._ask.messages))
        return {mark: position for mark, position in parts.items() if not mark.startswith("field")}

    def widen(self, said: str, reason: str) -> bool:
        """Take in a rejection. False if there is nothing more to try without."""
        if named := self._named(said):
            self._sure |= dict.fromkeys(named, reason)
            # What was left out on a guess may have been innocent.
            self._guess, self._guesses = {}, None
            return True
        self._guesses = self._guesses or self._suspects(said)
        self._guess = dict.fromkeys(next(self._guesses, ()), next(iter(self._guess.values()), reason))
        return bool(self._guess)

    def accept(self) -> list[Event]:
        """The provider has taken the request. Gives an event for each part that it newly does without."""
        self._refused.update(self.marks.keys() & self._options.keys())
        return [
            custom("left_out", model=self._model.name, part=mark.split()[0], name=self._name(mark), reason=reason)
            for mark, reason in sorted(self.marks.items())
        ]

    def _read_transcript(self) -> None:
        for at, message in enumerate(self._ask.messages):
            if message.left_out and message.origin == self._model.origin:
                for mark in message.left_out:
                    self._known[mark] = at
                    self._files.pop(mark, None)
            if message.attachments:
                for file in message.attachments:
                    mark = mark_of(file)
                    self._files[mark] = [*self._files.pop(mark, ()), file]
                    self._new_files.add(mark)
            elif self._new_files and message.role == "assistant":
                self._new_files = set()

    def _surplus(self) -> list[str]:
        """Past a limit, old attachments make room down to half of it, so that a cache is not lost at every step."""

        def share(marks: list[str]) -> float:
            files = [file for mark in marks for file in self._files[mark]]
            tokens = sum(file.tokens for file in files) / (0.75 * self._model.window)
            return max(len(files) / MAX_FILES, sum(file.size for file in files) / MAX_FILE_BYTES, tokens)

        shown = list(self._files)
        if share(shown) <= 1:
            return []
        kept: list[str] = []
        for mark in reversed(shown):
            if share([*kept, mark]) <= (1 if mark in self._new_files else 0.5):
                kept.append(mark)
        return [mark for mark in shown if mark not in kept]

    def _named(self, said: str) -> list[str]:
        if _NAMES_REASONING.search(said) and self._has_reasoning():
            return [REASONING]
        named = (each for each in self.options if re.search(each.words or re.escape(each.path), said, re.IGNORECASE))
        return [_field_mark(option, self._ask) for option in named]

    def _suspects(self, said: str) -> Iterator[set[str]]:
        """What to try without when a rejection does not say which part is wrong, the smallest loss first."""
        files = self._files.keys() - self._sure.keys()
        new = files & self._new_files
        reasoning = {REASONING} if self._has_reasoning() else set()
        pdfs = {mark for mark in files if self._files[mark][0].media_type == "application/pdf"}
        alone = [{mark} for mark in sorted(new)] if len(new) <= _MOST_TRIED_ALONE else []
        first = set() if files and _NAMES_A_FILE.search(said) else reasoning
        tried: list[set[str]] = [set()]
        for suspects in (first, *alone, pdfs, new, files, reasoning, files | reasoning):
            if suspects not in tried:
                tried.append(suspects)
                yield suspects

    def _has_reasoning(self) -> bool:
        sent = self._ask.messages[self._known.get(REASONING, 0) :]
        theirs = (self._model.origin, None)
        return REASONING not in self._sure and any(each.is_signed and each.origin in theirs for each in sent)

    def _name(self, mark: str) -> str:
        if mark == REASONING:
            return "earlier reasoning"
        return self._files[mark][-1].name if mark in self._files else self._options[mark].path


def mark_of(file: AttachmentRef) -> str:
    return f"attachment {file.hash}"


def _field_mark(option: Option, ask: Ask) -> str:
    """A setting's value is part of its mark, so that a corrected setting is tried."""
    is_setting = isinstance(option.value, str | int) and option.value != ask.scope
    return f"field {option.path}={option.value}" if is_setting else f"field {option.path}"
