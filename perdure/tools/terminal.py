"""What a terminal would show of a command's output. Unlike a terminal, it has no width and forgets no line."""

import re

_ESCAPE = r"\x1b(?:\[(?P<numbers>[0-?]*)[ -/]*(?P<verb>[@-~])|[]P_^][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
_CONTROL = re.compile(rf"{_ESCAPE}|[\r\x07\x08\x0e\x0f\x1b]")
_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|[]P_^][^\x07\x1b\n]{0,2000}\x1b?|[ -/]*)\Z")
_HEIGHT = 100
"""How far up the cursor can go."""
_WIDTH = 1000
"""How far right the cursor can jump."""


def render(output: str) -> str:
    terminal = Terminal()
    terminal.feed(output)
    return terminal.text


class Terminal:
    def __init__(self) -> None:
        self._settled: list[str] = []
        """Text that the cursor can no longer reach."""
        self._lines = [""]
        self._row = self._column = 0
        self._saved = (0, 0)
        self._unfinished = ""
        self._told = ""

    @property
    def text(self) -> str:
        return "".join(self._settled) + "\n".join(self._lines)

    def feed(self, output: str) -> None:
        output = _COLOUR.sub("", self._unfinished + output)  # by far the commonest, so dropped in one pass
        end = found.start() if (found := _UNFINISHED.search(output)) else len(output)
        output, self._unfinished, position = output[:end].replace("\r\n", "\n"), output[end:], 0
        for control in _CONTROL.finditer(output):
            self._write(output[position : control.start()])
            self._obey(control)
            position = control.end()
        self._write(output[position:])

    def news(self, *, redrawn: bool) -> str:
        """What to append to the news so far. Lines that changed are told again, but only if `redrawn` allows it."""
        text = self.text
        if text.startswith(self._told):
            news = text[len(self._told) :]
        elif redrawn or self._settled:
            told, lines = self._told.split("\n"), text.split("\n")
            same = next((at for at, (old, new) in enumerate(zip(told, lines, strict=False)) if old != new), len(lines))
            news = "\n" * bool(told[-1]) + "\n".join(lines[same:])
        else:
            return ""
        self._settled, self._told = [], "\n".join(self._lines)
        return news

    def _write(self, text: str) -> None:
        pieces = text.split("\n")
        if len(pieces) > 3 * _HEIGHT and self._row == len(self._lines) - 1:  # plain output, in one go
            self._write(pieces[0])
            self._settled.append("\n".join([*self._lines, *pieces[1:-_HEIGHT], ""]))
            self._lines, self._row, self._column, pieces = [""], 0, 0, pieces[-_HEIGHT:]
        for at, piece in enumerate(pieces):
            if at:
                self._move(self._row + 1, 0)
            if piece:
                line = self._lines[self._row].ljust(self._column)
                self._lines[self._row] = line[: self._column] + piece + line[self._column + len(piece) :]
                self._column += len(piece)
        if self._column > 100 * _WIDTH and self._row == len(self._lines) - 1:  # or each code would copy it all
            self._settled.append("\n".join(self._lines))
            self._lines, self._row, self._column = [""], 0, 0

    def _move(self, row: int, column: int) -> None:
        self._row, self._column = max(row, 0), max(column, 0)
        self._lines += [""] * (self._row + 1 - len(self._lines))
        if self._row >= 2 * _HEIGHT:
            self._settled.append("\n".join(self._lines[:_HEIGHT]) + "\n")
            del self._lines[:_HEIGHT]
            self._row, self._saved = self._row - _HEIGHT, (self._saved[0] - _HEIGHT, self._saved[1])

    def _obey(self, control: re.Match[str]) -> None:
        if control[0] == "\r":
            self._column = 0
            return
        first, second, *_ = [int(n[:4]) if n.isdigit() else 0 for n in f"{control['numbers']};".split(";")]
        row, column, line = self._row, self._column, self._lines[self._row]
        across, down = min(first or 1, _WIDTH), min(row + (first or 1), len(self._lines))
        moves = {
            "\b": (row, column - 1),
            "A": (row - (first or 1), column),
            "B": (down, column),
            "C": (row, column + across),
            "D": (row, column - across),
            "E": (down, 0),
            "F": (row - (first or 1), 0),
            "G": (row, across - 1),
            "H": (min(across - 1, len(self._lines)), min(second, _WIDTH) - 1),
        }
        match verb := control["verb"] or control[0]:
            case "K":
                self._lines[row] = {0: line[:column], 1: " " * column + line[column:]}.get(first, "")
            case "J" if first == 0:
                self._lines[row:] = [line[:column]]
            case "J" | "\x1bc":
                self._lines, self._row, self._column = [""], 0, 0
            case "s" | "\x1b7":
                self._saved = (row, column)
            case "u" | "\x1b8":
                self._move(*self._saved)
            case _ if verb in moves:
                self._move(*moves[verb])
