"""The command line: the table of commands, and the one place where an error becomes an exit code.

Commands are thin calls on `perdure.Client`.
"""

import atexit
import errno
import gc
import os
import sys
from signal import SIGINT, SIGPIPE

from cyclopts import App, Group, Parameter

import perdure
from perdure import suspension

STDIN = "\0"
"""Stands in for `-`, which cyclopts takes for an unknown option. No real argument can hold a NUL."""

app = App(
    name="perdure",
    help="A durable agent runtime on Temporal: no finished work is lost, no side effect is silently repeated.",
    help_epilogue="Settings come from PERDURE_* variables, `.env` and `perdure.toml`.",
    default_parameter=Parameter(negative=(), show_default=False),
)

# Each is imported when it is used, so that `perdure --help` pays for none of them.
_COMMANDS = {
    Group("Work", sort_key=1): [
        ("run", "run:run", "Run one turn, and print its answer."),
        ("chat", "chat:chat", "Talk with the agent. Typing while it works steers it."),
        ("acp", "acp:acp", "Be an editor's agent, over the Agent Client Protocol."),
        ("batch", "batch:app", "Run a turn for each row of a file, with one budget."),
        ("schedules", "schedules:app", "Start turns at set times."),
        ("eval", "batch:evaluate", "Try stored turns again with no side effect, and compare."),
    ],
    Group("Operate", sort_key=2): [
        ("turns", "turns:app", "List, follow, stop, resume and answer turns."),
        ("conversations", "conversations:app", "List, read, fork, compact, export and delete conversations."),
        ("usage", "service:usage", "Show tokens and cost by day, tenant and model."),
        ("tenants", "service:tenants", "Erase a tenant."),
        ("ui", "service:ui", "Open the Temporal UI, and keep an embedded one up."),
        ("status", "service:status", "Show what runs, and where."),
        ("trust", "trust:trust", "Let this folder's settings load code, move an endpoint or lower a guard."),
        ("mcp", "mcp:app", "Sign in to MCP servers."),
        ("doctor", "doctor:doctor", "Check the settings, the store, Temporal, the workers and the model."),
    ],
    Group("Serve", sort_key=3): [
        ("serve", "service:serve", "Run the HTTP API, a worker and any embedded parts."),
        ("worker", "service:worker", "Run a worker alone."),
        ("service", "user_service:app", "Have your jobs and schedules carried on after a crash or a reboot."),
    ],
}
for group, commands in _COMMANDS.items():
    for place, (name, target, summary) in enumerate(commands):
        app.command(f"perdure.cli.{target}", name=name, help=summary, group=group, sort_key=place)
for flag in ("--help", "--version"):
    app[flag].group = "Options"


def main() -> None:
    """Set the process up, and run the command that its arguments name."""
    # Imports make many objects and no garbage. By default they are collected again and again, and once more at exit.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    suspension.install()
    run_command(sys.argv[1:])


def run_command(words: list[str]) -> None:
    """Run a command, and exit with its code or with that of its error."""
    try:
        app([STDIN if word == "-" else word for word in words])
    except KeyboardInterrupt:
        sys.exit(128 + SIGINT)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes stdout on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + SIGPIPE)
    except Exception as error:
        from perdure.cli import screen
        from perdure.cli.hosting import Signalled

        if isinstance(error, Signalled):
            sys.exit(error.exit_code)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            where = error.filename or "a file in perdure's home"
            error = perdure.Unavailable(f"Cannot write {where}: {error.strerror}. Make room, or set PERDURE_HOME.")
        if not isinstance(error, perdure.PerdureError):
            raise
        screen.problem(str(error))
        sys.exit(2 if isinstance(error, perdure.SettingsError | perdure.InvalidRequest | perdure.NotFound) else 1)
