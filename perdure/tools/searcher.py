"""The process behind `search_files`. It reads its job from stdin and prints a line for each match.

It is run by path, without site-packages, so it imports the standard library alone.
"""

# ruff: noqa: PTH123 - importing pathlib would slow every search.

import itertools
import marshal
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress

EXCERPT = 200
LONGEST_READ = 20_000_000


def main() -> None:
    pattern, files, secrets, most, longest_line, seconds = marshal.loads(sys.stdin.buffer.read())
    # The kernel ends this process when its time is up, even if the worker is gone by then.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    try:
        regex = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"pattern is not a regular expression: {error}. Put \\ before a character that is meant literally.")
    found = (match for name in files for match in matches(regex, name, secrets, longest_line))
    for match in itertools.islice(found, most):
        sys.stdout.buffer.write(f"{match}\n".encode(errors="replace"))
        sys.stdout.buffer.flush()


def matches(regex: re.Pattern[str], name: str, secrets: list[str], longest_line: int) -> Iterator[str]:
    with suppress(OSError):
        with open(name, "rb") as start:
            if b"\0" in start.read(8192):
                return
        with open(name, encoding="utf-8-sig", errors="replace", newline="\n") as file:
            number = 1
            while line := file.readline(LONGEST_READ):
                text = line.rstrip("\r\n")
                # Before the match, or an excerpt could show part of a secret, and a pattern could spell one out.
                for secret in secrets:
                    text = text.replace(secret, "[redacted]")
                if match := regex.search(text):
                    yield f"{name}:{number + match.start() // longest_line}:{excerpt(text, match.start())}"
                number += 1 + (len(line) - 1) // longest_line


def excerpt(text: str, position: int) -> str:
    start = max(0, min(position - EXCERPT // 4, len(text) - EXCERPT))
    return ("…" if start else "") + text[start : start + EXCERPT] + ("…" if start + EXCERPT < len(text) else "")


if __name__ == "__main__":
    main()
