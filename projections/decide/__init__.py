"""Decisions: each takes an email and the time, and returns the events to append, perhaps none.

A decision may be asked again of a newer state, after its append lost to another. So each checks that it
still applies.
"""

from collections.abc import Callable, Sequence
from datetime import datetime

from projections.email import Email
from projections.events import Event

Decision = Callable[[Email, datetime], Sequence[Event]]
