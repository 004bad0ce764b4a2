"""`export`, `receipt` and `checkpoint`: what an auditor takes away."""

import signal
import sys
from contextlib import suppress
from typing import Annotated

import msgspec
from cyclopts import Parameter

from daemon.audit.custody import CheckpointFolder
from daemon.audit.export import await_sealing, export_log, export_receipt
from daemon.audit.lines import End
from daemon.cli.bars import progress_bars
from daemon.cli.context import current_config, database
from daemon.errors import UserError
from daemon.store.checkpoints import latest_checkpoints
from daemon.store.migrate import read_installation

Flag = Annotated[bool, Parameter(negative="")]


async def export(*, personal_data: Flag = False) -> None:
    """Write every sealed event to standard output as JSON Lines, for `verify`.

    Parameters
    ----------
    personal_data
        Add keys, addresses, content and notes. The auditor role may not.
    """
    config = current_config()
    with suppress(BrokenPipeError):
        async with database(config) as db:
            local = None
            with suppress(OSError):  # an auditor may not be allowed in the daemon's folders
                local = CheckpointFolder(config, (await read_installation(db)).id).read()
            with progress_bars(hidden=sys.stdout.isatty()) as show:
                end = await export_log(
                    db, _write, personal=personal_data, local=local,
                    progress=lambda done, total: show("Exporting", done, total),
                )  # fmt: skip
        return _warn_of_unsealed(end)
    sys.exit(128 + signal.SIGPIPE)


async def receipt(key: str, /, *, personal_data: Flag = False) -> None:
    """Write one email's history with its proofs, for `verify`. It reveals no other email.

    Parameters
    ----------
    key
        The email's key.
    personal_data
        Add its key, addresses, content and notes. The auditor role may not.
    """
    async with database() as db:
        _warn_of_unsealed(await export_receipt(db, _write, key, personal=personal_data))


async def checkpoint(*, json: Flag = False) -> None:
    """Print the latest signed checkpoint to keep, and its verifier key on standard error.

    Parameters
    ----------
    json
        Print both as one JSON object.
    """
    async with database() as db:
        await await_sealing(db)
        latest = await latest_checkpoints(db)
    if not latest:
        raise UserError("there is no checkpoint yet: `sendledger run` signs them")
    signed = latest[0]
    if json:
        fields = {name: getattr(signed, name) for name in ("origin", "size", "key", "note")}
        _write(msgspec.json.encode(fields) + b"\n")
    else:
        _write(signed.note.encode())
        print(f"Verifier key: {signed.key}", file=sys.stderr)


def _write(data: bytes) -> None:
    """Past Python's buffer, which would fail again at exit if the reader has gone."""
    with open(sys.stdout.fileno(), "wb", closefd=False) as out:
        out.write(data)


def _warn_of_unsealed(end: End) -> None:
    if end.unsealed:
        print(
            f"sendledger: {end.unsealed} committed event(s) are not yet sealed, and are left out. "
            "A running daemon seals them within a second",
            file=sys.stderr,
        )
