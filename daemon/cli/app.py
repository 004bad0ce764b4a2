"""The `sendledger` command. Each command's module is imported only when it runs, so that all start quickly."""

import os
import sys
from pathlib import Path
from typing import Annotated

import uvloop
from cyclopts import App, Parameter

from daemon.cli.context import VARIABLE
from daemon.errors import UserError

COMMANDS = {
    "migrate": "run:migrate",
    "run": "run:run",
    "login": "login:login",
    "recover": "recover:recover",
    "replay": "replay:replay",
    "export": "export:export",
    "verify": "verify:verify",
    "receipt": "export:receipt",
    "checkpoint": "export:checkpoint",
    "report": "report:report",
    "recount": "recount:recount",
    "erase": "erase:erase",
    "suppressions": "suppressions:app",
    "token": "token:app",
}

app = App(name="sendledger", help="Sends each intended email once, and can prove what happened to it.")
for name, target in COMMANDS.items():
    app.command(f"daemon.cli.{target}", name=name)


@app.meta.default
def _launch(
    *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)], config: Path | None = None
) -> None:
    if config is not None:
        os.environ[VARIABLE] = str(config)
    uvloop.run(app.run_async(tokens))


def main() -> None:
    try:
        app.meta()
    except UserError as error:
        sys.exit(f"sendledger: {error}")
