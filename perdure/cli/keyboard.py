"""Keeping a Ctrl-D that is typed while no prompt is reading."""

import fcntl
import os
import select
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def ctrl_d_as_a_key() -> Iterator[None]:
    """Between prompts the terminal is in line mode, where it keeps Ctrl-D for itself. This makes it a plain key.

    Raises `EOFError` if the terminal has taken one already.
    """
    keyboard = sys.stdin.fileno()
    if select.select([keyboard], [], [], 0)[0] and not any(fcntl.ioctl(keyboard, termios.FIONREAD, bytes(4))):
        raise EOFError
    before, during = termios.tcgetattr(keyboard), termios.tcgetattr(keyboard)
    during[-1][termios.VEOF] = bytes([os.fpathconf(keyboard, "PC_VDISABLE")])
    termios.tcsetattr(keyboard, termios.TCSANOW, during)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal has been closed
            termios.tcsetattr(keyboard, termios.TCSANOW, before)
