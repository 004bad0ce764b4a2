"""The record of attempts and orders that is kept outside the database, so that a restore cannot hide them.

Each run of a daemon appends JSON lines to files of its own, in state_dir/witness/INSTALLATION, and
begins new ones daily. They hold marks, never personal data.
"""

import asyncio
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal, get_args

import msgspec
from msgspec import Struct

from daemon.disk import opened_folder, sync_folder, try_lock
from daemon.errors import UserError
from daemon.ledger.ledger import NOTHING_WITNESSED, Witnessed

Kind = Literal["attempts", "orders"]
STUB = ".pruned"
DAY_SECONDS = 86400
# Written ahead as zeros, so that a sync has no file size to journal, and a full disk shows early.
RESERVE_BYTES = 256 * 1024
# How many commits a daemon may have under way. They may be witnessed in another order than they were committed in.
COMMITS_AT_ONCE = 4
SLOW_SYNC_SECONDS = 0.0008  # a quicker sync is over before a thread could take it on
_sync = getattr(os, "fdatasync", os.fsync)


class WitnessedAttempt(Struct, array_like=True, gc=False):
    """An attempt, and whom it carried. Recipients are named by their places in the content, never by address."""

    email_id: int
    version: int  # of its attempt_started
    mark: str
    channel: str
    account: str
    only: tuple[int, ...] | None = None  # None: every recipient
    refused: dict[int, int] = {}  # the reply's code for each who was refused for good
    suppressed: tuple[int, ...] = ()
    handed_on: tuple[int, ...] = ()  # left to a continuation
    recipient_marks: tuple[str, ...] = ()  # of a raw message, which may come again in other parts


class Order(Struct, frozen=True, omit_defaults=True):
    """An event that stops mail or access, or deletes data. After a restore an id recurs, but not with its time."""

    event_id: int
    at: datetime
    type: str
    subject: str | None = None  # an email's or address's mark, a pause's scope, or a token's fingerprint
    channel: str | None = None
    cause: str | None = None


class Entry(Struct, omit_defaults=True):
    at: datetime
    actor: str
    attempts: list[WitnessedAttempt] = []
    orders: list[Order] = []


_decode = msgspec.json.Decoder(Entry).decode


def witness_folder(state_dir: Path, installation_id: str) -> Path:
    return state_dir / "witness" / installation_id


def witness_files(folder: Path, kind: Kind) -> list[Path]:
    """The files of one kind, oldest first, with pruning's stub. Unlike a glob, it fails on an unreadable folder."""
    return sorted(p for p in folder.iterdir() if p.name.endswith((f".{kind}.jsonl", f".{kind}{STUB}")))


def read_entries(path: Path) -> Iterator[Entry]:
    with suppress(FileNotFoundError), path.open("rb") as lines:  # a daemon may just have pruned it
        yield from _entries(path, lines)


def orders_in(files: Iterable[Path]) -> Iterator[Order]:
    return (order for path in files for entry in read_entries(path) for order in entry.orders)


def last_entries(path: Path) -> list[Entry]:
    """The file's last few entries with an attempt or an order, or else its last entry. The newest is first.

    Overlapping commits may be witnessed out of order, but the newest commit is always among these.
    Only the file's end is read.
    """
    latest: list[Entry] = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        start, window = file.seek(0, os.SEEK_END), RESERVE_BYTES
        while start > 0:
            start, window = max(0, start - window), window * 2
            file.seek(start)
            latest, telling = [], []
            for entry in _entries(path, reversed(file.readlines()[1 if start else 0 :])):
                latest = latest or [entry]
                if entry.attempts or entry.orders:
                    telling.append(entry)
                if len(telling) == COMMITS_AT_ONCE:
                    return telling
            latest = telling or latest
    return latest


def _entries(path: Path, lines: Iterable[bytes]) -> Iterator[Entry]:
    """Decodes the lines. One that a crash tore is skipped: it was never synced, so nothing was sent on it."""
    try:
        yield from (_decode(line) for line in lines if line.endswith(b"\n") and b"\0" not in line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise UserError(f"the witness file {path} is damaged: delete its bad line, or move it away") from None


def reach(folder: Path) -> tuple[datetime, bool] | None:
    """When the witness in this folder began, and whether it has seen an attempt. None if it is empty."""
    files = witness_files(folder, "attempts")
    first = next((entry for path in files for entry in read_entries(path)), None)
    if first is None:
        return None
    return first.at, any(entry.attempts for path in files for entry in last_entries(path))


def prune(folder: Path, before: datetime) -> None:
    """Deletes closed files that end before then. Their newest lines stay, so an older backup is still noticed."""
    with opened_folder(folder) as folder_fd:
        fcntl.flock(folder_fd, fcntl.LOCK_EX)
        for kind in get_args(Kind):
            ends = {path: last_entries(path) for path in witness_files(folder, kind) if not _in_use(path)}
            old = {path: end for path, end in ends.items() if end and end[0].at < before}
            telling = [path for path, end in old.items() if end[0].attempts or end[0].orders]
            newest = max(telling, key=lambda path: old[path][0].at, default=None)
            if newest is not None and newest.suffix == STUB:
                del old[newest]
            elif newest is not None:
                with newest.with_suffix(STUB).open("wb") as stub:
                    stub.write(msgspec.json.Encoder().encode_lines(old[newest][::-1]))
                    stub.flush()
                    os.fsync(stub.fileno())
                os.fsync(folder_fd)
                old.pop(newest.with_suffix(STUB), None)  # a crash left it, and it is written anew
            for path in old:
                path.unlink()


def _in_use(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)
    return False


class Witness:
    """Appends one daemon's attempts, or the orders that it has seen, to files of its own."""

    def __init__(self, folder: Path, actor: str, now: datetime, kind: Kind = "attempts") -> None:
        self.folder = folder
        self.kind = kind
        self.actor = actor
        self.last: Witnessed = NOTHING_WITNESSED
        self.failure: str | None = None  # why the last write failed; nothing is sent until one succeeds
        self._fd: int | None = None
        self._sync_seconds = 0.0
        try:
            self._make_folder()
            self._begin_file(now)
        except OSError as error:
            raise UserError(f"cannot write in {folder}: {error.strerror}") from None

    def record(self, entry: Entry, *, sync: bool = True) -> bool:
        """Writes the entry, and says whether that worked. With `sync` it is then on disk."""
        if self.is_lost():
            return False
        try:
            if self._fd is None or time.monotonic() > self._next_file_at:
                self._begin_file(entry.at)
            self._write(entry, sync=sync)
        except OSError as error:
            self._fail(error)
            return False
        if self.is_lost():  # it went during the write
            return False
        self.failure = None
        if entry.attempts:
            self.last = (entry.attempts[-1].email_id, entry.attempts[-1].version, entry.actor)
        return True

    async def record_without_blocking(self, entry: Entry) -> bool:
        """Like `record`, but on a slow disk it leaves the sync to a thread."""
        if (
            self._sync_seconds < SLOW_SYNC_SECONDS
            or self._fd is None
            or time.monotonic() > self._next_file_at - 1
        ):
            return self.record(entry)
        path = self._path
        try:
            # Linux reports a failed write once to each open descriptor. So that overlapping syncs all hear of it,
            # each opens its own, before it writes.
            with path.open("rb", buffering=0) as file:
                if not self.record(entry, sync=False):
                    return False
                await asyncio.to_thread(self._timed_sync, file.fileno())
                return os.path.samestat(os.fstat(file.fileno()), path.stat())
        except OSError as error:
            if path == self._path and not self.is_lost():  # a lost file stays open, for `mend` to copy
                self._fail(error)
            return False

    def is_lost(self) -> bool:
        """Whether the open file has been deleted or replaced. Writes would succeed, and never be read."""
        if self._fd is None:
            return False
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._fd), self._path.stat()):
                return False
        self.failure = "its file in state_dir is gone or out of reach"
        return True

    def mend(self, now: datetime) -> bool:
        """Begins a new file, in a new folder if need be, with all that a lost file held. Says whether that worked."""
        try:
            self._make_folder()
            if self._fd is not None and self.is_lost():
                with open(os.dup(self._fd), "rb") as lost:
                    self._begin_file(now)
                    lost.seek(0)
                    for entry in _entries(self._path, lost):
                        if entry.attempts or entry.orders:
                            self._write(entry, sync=False)
        except OSError as error:
            self.failure = error.strerror or "write failed"
            return False
        return self.record(Entry(now, self.actor))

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
        for path in witness_files(self.folder, self.kind):
            first = next(read_entries(path), None)
            if first is not None and path.suffix != STUB:
                seen.add(first.actor)
                if _in_use(path):
                    alive.add(first.actor)
        return sorted(seen - alive)

    def _fail(self, error: OSError) -> None:
        self.failure = error.strerror or "write failed"
        self.close()  # after a failed sync the file's state is not known, so the next write begins another

    def _make_folder(self) -> None:
        for folder in (self.folder.parent.parent, self.folder):  # state_dir is private too
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _begin_file(self, now: datetime) -> None:
        path = self.folder / f"{now:%Y%m%dT%H%M%S}-{os.urandom(4).hex()}.{self.kind}.jsonl"
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.close()
        self._fd, self._path = fd, path
        self._written = self._reserved = 0
        self._next_file_at = time.monotonic() + DAY_SECONDS
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            self._write(Entry(now, self.actor))
        except OSError:
            path.unlink()
            raise
        for folder in (self.folder, self.folder.parent, self.folder.parent.parent):
            sync_folder(folder)

    def _write(self, entry: Entry, *, sync: bool = True) -> None:
        if self._fd is None:
            raise OSError("the witness is closed")
        line = msgspec.json.encode(entry) + b"\n"
        data = line if self._written + len(line) <= self._reserved else line + bytes(RESERVE_BYTES)
        if os.pwrite(self._fd, data, self._written) < len(data):
            raise OSError(28, "No space left on device")
        if sync:
            self._timed_sync(self._fd)
        self._reserved = max(self._reserved, self._written + len(data))
        self._written += len(line)

    def _timed_sync(self, fd: int) -> None:
        began = time.monotonic()
        _sync(fd)
        # It rises slowly, so that one stalled sync does not mark the disk as slow.
        self._sync_seconds = min(time.monotonic() - began, 2 * self._sync_seconds + 0.0001)
