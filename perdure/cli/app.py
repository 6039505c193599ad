"""The table of commands, and the one place where an error becomes an exit code."""

import sys

from cyclopts import App

app = App(name="perdure", help="A durable agent runtime on Temporal.")
app.command("perdure.cli.service:serve", name="serve", help="Run the HTTP API, a worker and any embedded parts.")
app.command("perdure.cli.service:worker", name="worker", help="Run a worker alone.")


def main() -> None:
    from perdure.errors import PerdureError

    try:
        app()
    except PerdureError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
