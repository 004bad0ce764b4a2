"""The record of attempts that is kept outside the database, so that a restore cannot hide them.

Each run of a daemon appends JSON lines to a file of its own, in state_dir/witness/INSTALLATION.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from daemon.errors import UserError
from daemon.store.ledger import NOTHING_WITNESSED, Witnessed

DAY_SECONDS = 86400
# Written ahead as zeros, so that a sync has no file size to journal, and a full disk shows early.
RESERVE_BYTES = 256 * 1024


class WitnessedAttempt(Struct, array_like=True, gc=False):
    email_id: int
    version: int  # of its attempt_started
    mark: str
    channel: str
    account: str


class Entry(Struct, omit_defaults=True):
    at: datetime
    actor: str
    attempts: list[WitnessedAttempt] = []


_decode = msgspec.json.Decoder(Entry).decode


def witness_folder(state_dir: Path, installation_id: str) -> Path:
    return state_dir / "witness" / installation_id


def read_entries(path: Path) -> Iterator[Entry]:
    """A line that a crash tore was never synced, so nothing was sent on it."""
    with path.open("rb") as lines:
        for line in lines:
            if line.endswith(b"\n") and b"\0" not in line:
                yield _decode(line)


class Witness:
    def __init__(self, folder: Path, actor: str, now: datetime) -> None:
        self.folder = folder
        self.actor = actor
        self.last: Witnessed = NOTHING_WITNESSED
        self.failure: str | None = None  # why the last write failed; nothing is sent until one succeeds
        self._fd: int | None = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._begin_file(now)
        except OSError as error:
            raise UserError(f"cannot write in {folder}: {error.strerror}") from None

    def record(self, entry: Entry) -> bool:
        """Whether it is on disk. It blocks, since every connection that has a dot to send waits for it anyway."""
        try:
            if self._fd is None or time.monotonic() > self._next_file_at:
                self._begin_file(entry.at)
            self._write(entry)
        except OSError as error:
            self.failure = error.strerror or "write failed"
            self.close()  # after a failed sync the file's state is not known, so begin another
            return False
        self.failure = None
        if entry.attempts:
            self.last = (entry.attempts[-1].email_id, entry.attempts[-1].version, entry.actor)
        return True

    def close(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            try:
                os.ftruncate(fd, self._written)
            except OSError:
                pass  # readers skip the zeros
            finally:
                os.close(fd)

    def departed_actors(self) -> list[str]:
        """Daemons whose last file here has lost its lock: they are dead, whatever their lease says."""
        alive, seen = set(), set()
        for path in self.folder.glob("*.jsonl"):
            first = next(read_entries(path), None)
            if first is not None:
                seen.add(first.actor)
                with path.open("rb") as file:
                    try:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    except BlockingIOError:
                        alive.add(first.actor)
        return sorted(seen - alive)

    def _begin_file(self, now: datetime) -> None:
        self.close()
        path = self.folder / f"{now:%Y%m%dT%H%M%S}-{os.urandom(4).hex()}.jsonl"
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._written = self._reserved = 0
        self._next_file_at = time.monotonic() + DAY_SECONDS
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            self._write(Entry(now, self.actor))
        except OSError:
            path.unlink()
            raise
        for folder in (self.folder, self.folder.parent, self.folder.parent.parent):
            folder_fd = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(folder_fd)
            finally:
                os.close(folder_fd)

    def _write(self, entry: Entry) -> None:
        if self._fd is None:
            raise OSError("the witness is closed")
        line = msgspec.json.encode(entry) + b"\n"
        data = line if self._written + len(line) <= self._reserved else line + bytes(RESERVE_BYTES)
        if os.pwrite(self._fd, data, self._written) < len(data):
            raise OSError(28, "No space left on device")
        getattr(os, "fdatasync", os.fsync)(self._fd)
        self._reserved = max(self._reserved, self._written + len(data))
        self._written += len(line)
