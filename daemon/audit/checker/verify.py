"""Checks an export or a receipt, with no database: first that it is what was signed, then the guarantee."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from tempfile import TemporaryFile

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from daemon.audit.checker.buckets import Buckets
from daemon.audit.checker.digests import mismatch
from daemon.audit.checker.guarantee import Breach, History, Repeat
from daemon.audit.checker.links import decode_link, links_of, match_links
from daemon.audit.checker.statement import Mismatch, Statement, read_statement
from daemon.audit.proofs import lines as ln
from daemon.audit.proofs.merkle import Tree, leaf_hash, proves_inclusion
from daemon.audit.proofs.signed_notes import Checkpoint, VerifierKey, restores_in
from daemon.errors import UserError

EMAILS_PER_PILE = 2048
MARK_PILES = 256
LINES_PER_TURN = 8192
MOST_PROBLEMS = 100
LONGEST_COMMIT = 20_000  # positions over which the events of one commit may be spread
Progress = Callable[[str, int, int], object]


class Trust(Struct, frozen=True):
    """What the auditor brings."""

    keys: Sequence[VerifierKey] = ()
    kept: Sequence[Checkpoint] = ()
    restores: int = 0


class Findings(Struct):
    of: str = "log"
    origin: str | None = None
    size: int = 0
    events: int = 0
    emails: int = 0
    void_positions: int = 0
    unsealed: int = 0
    personal_checked: int = 0
    restores: int = 0
    keys: list[str] = []
    digest: str | None = None  # of a receipt's content
    statement: Statement | None = None  # of a receipt
    continuations: int = 0
    dropped: list[int] = []  # emails that went without recipients who were refused only for now
    repeats: list[Repeat] = []
    problems: list[str] = []


class Broken(Exception):
    """The file is not what was signed, so nothing after this place means anything."""


def verify(lines: Iterable[bytes], trust: Trust, progress: Progress = lambda *_: None) -> Findings:
    found = Findings()
    with TemporaryFile() as events_scratch, TemporaryFile() as marks_scratch:
        emails = Buckets(events_scratch)
        reader = _Reader(trust, found, emails, progress)
        try:
            reader.read(iter(lines))
        except Broken as error:
            found.problems.append(str(error))
            return found
        if found.restores > trust.restores and not reader.begins_after_restore:
            found.problems.append(
                f"signed events were lost {found.restores} time(s), as the origin {found.origin} says: the "
                "database was restored, or its tail was cut. "
                f"If that is accounted for, give --restores {found.restores}"
            )
        problems_before = len(found.problems)
        histories = _audit(emails, Buckets(marks_scratch), found, progress)
    if found.of == "email" and len(found.problems) == problems_before:
        try:
            found.statement = read_statement(histories, reader.receipt_events, reader.receipt_personal)
            found.digest = next(h.digest for h in histories if h.email_id == found.statement.email_id)
        except (Mismatch, msgspec.DecodeError) as error:
            found.problems.append(str(error))
    return found


class _Reader:
    def __init__(self, trust: Trust, found: Findings, emails: Buckets, progress: Progress) -> None:
        self._trust, self._found, self._emails, self._progress = trust, found, emails, progress
        self._tree = Tree()
        self._leaves: list[bytes] = []  # read, and not yet in the tree
        self._kept = sorted(trust.kept, key=lambda checkpoint: -checkpoint.size)
        self._signed: Checkpoint | None = None
        self._trusted_size = -1
        self._proofs = 0
        self._channels: set[str] = set()
        self.receipt_events: list[ln.EventLine] = []
        self.receipt_personal: dict[int, ln.Personal] = {}  # by event id

    @property
    def begins_after_restore(self) -> bool:
        """Whether this receipt opens with a void position, which a restore leaves, and has nothing recovered."""
        types = [event.type for event in self.receipt_events]
        return types[:1] == [None] and "intent_recovered" not in types and "attempt_recovered" not in types

    def read(self, lines: Iterator[bytes]) -> None:
        found = self._found
        self._begin(next(lines, b""))
        whole = found.of == "log"
        pending, leaves = self._emails.pending, self._leaves
        event: ln.EventLine | None = None
        number, position, count, leaf = 1, 0, 0, b""
        try:
            for number, line in enumerate(lines, 2):
                if not line.startswith(ln.EVENT_START):
                    other = ln.decode_other_line(line)
                    if isinstance(other, ln.End):
                        if next(lines, None) is not None:
                            raise Broken(f"line {number + 1} comes after the end")
                        return self._end(other, count)
                    self._take(other, event, leaf, number)
                    continue
                event = ln.decode_event_line(line)
                if event.position != position + 1 and (whole or event.position <= position):
                    raise Broken(_out_of_place(number, position + 1, event.position))
                position = event.position
                leaf = leaf_hash(line[: -ln.LEAF_SUFFIX_BYTES])
                if event.type is None and event.id > 0:
                    raise Broken(f"position {position} (line {number}): event {event.id} was removed")
                if not line.endswith(ln.leaf_suffix(leaf)):
                    raise Broken(
                        f"position {position} (line {number}): event {event.id} is not what was sealed"
                    )
                if event.email_id is not None:
                    pending[event.email_id // EMAILS_PER_PILE].append(line)
                elif event.type is None:
                    found.void_positions += 1
                count += 1
                if whole:
                    leaves.append(leaf)
                else:
                    self.receipt_events.append(event)
                if not count % LINES_PER_TURN:
                    self._grow()
                    self._emails.spill()
                    self._progress("Checking the seals", count, found.size)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise Broken(f"line {number}, after position {position}, is damaged or cut short") from None
        raise Broken(f"the tail was cut: the file stops after position {position} of {found.size}")

    def _begin(self, line: bytes) -> None:
        try:
            header = ln.decode_other_line(line)
        except (msgspec.DecodeError, ValueError):
            header = None
        if not isinstance(header, ln.Header):
            raise Broken("line 1 is not the header of a sendledger export or receipt")
        if header.format != ln.FORMAT:
            raise UserError(f"the file has format {header.format}, and this sendledger reads {ln.FORMAT}")
        if header.of == "email" and any(kept.size != header.size for kept in self._kept):
            raise UserError(
                "a receipt can be held only to a checkpoint of its own size: check an export instead"
            )
        self._found.of, self._found.size = header.of, header.size

    def _take(self, line: ln.OtherLine, event: ln.EventLine | None, leaf: bytes, number: int) -> None:
        receipt = self._signed if self._found.of == "email" else None
        match line:
            case ln.CheckpointLine():
                self._checkpoint(line, number)
            case ln.Unlisted():
                raise Broken(f"event {line.event_id} was inserted: it is neither sealed nor waiting to be")
            case ln.Personal() if event:
                if part := mismatch(event, line, self._channels):
                    raise Broken(
                        f"position {event.position} (line {number}): the {part} does not match its digest"
                    )
                self._found.personal_checked += 1
                if receipt:
                    self.receipt_personal[event.id] = line
                if line.content:
                    self._channels.add(line.content.channel)
            case ln.Proof() if event and receipt and self._proofs < event.position:
                if not proves_inclusion(leaf, event.position - 1, receipt.size, line.path, receipt.root):
                    raise Broken(
                        f"position {event.position} (line {number}): the event is not in the signed tree"
                    )
                self._proofs = event.position
                self._found.events += 1
            case _:
                raise Broken(f"line {number} is out of place")

    def _checkpoint(self, line: ln.CheckpointLine, number: int) -> None:
        found, key, checkpoint = self._found, VerifierKey.parse(line.key), Checkpoint.parse(line.note)
        if not key.signed(line.note):
            raise Broken(f"line {number}: the checkpoint at position {checkpoint.size} has a bad signature")
        if found.of == "log":
            self._grow()
            self._compare(checkpoint, f"the checkpoint on line {number}")
        elif checkpoint.size != found.size or any(
            other.root != checkpoint.root for other in (self._signed or checkpoint, *self._kept)
        ):
            raise Broken(f"line {number}: the receipt's checkpoint disagrees with another")
        self._signed = checkpoint
        if restores_in(checkpoint.origin) >= found.restores:
            found.origin, found.restores = checkpoint.origin, restores_in(checkpoint.origin)
        if key in self._trust.keys:
            self._trusted_size = checkpoint.size
        if line.key not in found.keys:
            found.keys.append(line.key)

    def _grow(self) -> None:
        tree, leaves = self._tree, self._leaves
        while self._kept and (wanted := self._kept[-1].size - tree.size) <= len(leaves):
            tree.extend(leaves[:wanted])
            del leaves[:wanted]
            if (kept := self._kept.pop()).root != tree.root():
                raise Broken(
                    f"the log does not extend the kept checkpoint: positions 1 to {kept.size} are not what it signs"
                )
        tree.extend(leaves)
        leaves.clear()

    def _compare(self, checkpoint: Checkpoint, name: str) -> None:
        size = self._tree.size
        if checkpoint.size > size:
            raise Broken(f"the tail was cut after position {size}: {name} signs {checkpoint.size} positions")
        if checkpoint.size < size:
            raise Broken(f"events were inserted by position {size}: {name} signs only {checkpoint.size}")
        if checkpoint.root != self._tree.root():
            first = min(size, self._signed.size + 1 if self._signed else 1)
            raise Broken(f"positions {first} to {size} were changed: they are not what {name} signs")

    def _end(self, end: ln.End, count: int) -> None:
        found = self._found
        found.unsealed = end.unsealed
        if found.of == "email":
            if not 0 < count == found.events == end.events:
                raise Broken("the receipt lacks an event or a proof")
            found.events -= found.void_positions
        else:
            found.events = count - found.void_positions
            self._grow()
            if self._kept:
                self._compare(self._kept[0], "the kept checkpoint")
            if count < found.size:
                raise Broken(f"the tail was cut after position {count} of {found.size}")
            if (signed := self._signed.size if self._signed else 0) < count:
                raise Broken(
                    f"no checkpoint signs positions {signed + 1} to {count}: they were inserted, a checkpoint "
                    "was removed, or the daemon was stopped before it signed"
                )
            if not count == found.size == end.events:
                raise Broken(f"the header or the end disagrees with the {count} positions in the file")
        if self._trust.keys and self._trusted_size < found.size:
            raise Broken(f"no trusted key signs positions {max(self._trusted_size, 0) + 1} to {found.size}")


def _out_of_place(number: int, expected: int, position: int) -> str:
    cause = "removed or reordered" if position > expected else "inserted or reordered"
    return f"position {expected} (line {number}): found position {position}, so an event was {cause}"


def _audit(emails: Buckets, marks: Buckets, found: Findings, progress: Progress) -> list[History]:
    """Holds each email, and the links between emails, to the guarantee. Returns a receipt's histories."""

    def note(problem: str) -> None:
        if len(found.problems) < MOST_PROBLEMS and problem not in found.problems:
            found.problems.append(problem)

    done = 0
    of_receipt = []
    for turn, bucket in enumerate(emails, 1):
        for history in _judge(bucket, note):
            found.emails += 1
            found.repeats += history.repeats()
            found.continuations += len(history.handovers)
            if history.dropped_recipients:
                found.dropped.append(history.email_id)
            if found.of == "email":
                of_receipt.append(history)
                # A resend is another email, so the receipt does not show whether it went.
                found.repeats += [
                    replace(r, exception="resend_ordered") for _, r in history.doubling_resends()
                ]
            for link in links_of(history):
                marks.pending[zlib.crc32(link.mark.encode()) % MARK_PILES].append(
                    msgspec.json.encode(link) + b"\n"
                )
        if not turn % 8:
            marks.spill()
        progress("Checking the guarantee", done := done + len(bucket), found.events)
    complete_to = found.size - LONGEST_COMMIT if found.unsealed else found.size
    if of_receipt:
        complete_to = -1  # a receipt need not be complete
    for bucket in marks:
        found.repeats += match_links(map(decode_link, bucket), note, complete_to)
    once = {(repeat.email_id, repeat.position, repeat.exception): repeat for repeat in found.repeats}
    found.repeats = [once[name] for name in sorted(once)]
    return of_receipt


def _judge(bucket: list[bytes], note: Callable[[str], None]) -> Iterable[History]:
    """Only an email's first breach is noted, since the rest may follow from it."""
    histories: dict[int | None, History] = {}
    breached = set()
    for event in map(ln.decode_event_line, bucket):
        history = histories.get(event.email_id)
        if history is None:
            history = histories[event.email_id] = History(event.email_id or 0)
        try:
            history.take(event)
        except (Breach, msgspec.DecodeError, ValueError, TypeError) as error:
            if event.email_id not in breached:
                breached.add(event.email_id)
                cause = error if isinstance(error, Breach) else "its data or time does not fit its type"
                note(f"position {event.position}, email {event.email_id}: {cause}")
    return histories.values()
