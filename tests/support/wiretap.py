"""A proxy in front of Postgres, which strikes at an exact step between a claim and its result."""

import asyncio
from dataclasses import dataclass

# What an append carries, as it looks on the wire. An array's element comes after its length.
CLAIM = b'{"owner":"daemon:'
START = b"\x0fattempt_started"
RESULT = b"\x10attempt_accepted"
_COMMITTED = b"Z\0\0\0\x05I"


@dataclass
class Trap:
    marker: bytes
    committed: bool
    strike: object
    cut: bool
    sprung: asyncio.Future


class Wiretap:
    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.trap = None
        self.ends = set()

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(lambda: _ClientEnd(self), "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for end in list(self.ends):
            end.cut()

    def url(self, direct_url):
        return direct_url.replace(f":{self.upstream_port}/", f":{self.port}/")

    def arm(self, marker, *, committed, strike=lambda: None, cut=True):
        """Strikes at the next statement with `marker`: before Postgres sees it, or once it has committed.

        With `cut`, the statement or its acknowledgement is lost with the connection. Returns a future,
        which disarms the trap if it is cancelled.
        """
        self.trap = Trap(marker, committed, strike, cut, asyncio.get_running_loop().create_future())
        return self.trap.sprung


class _End(asyncio.Protocol):
    transport = None
    other = None

    def connection_lost(self, error):
        if self.other and self.other.transport:
            self.other.transport.close()

    def cut(self):
        for end in (self, self.other):
            if end and end.transport:
                end.transport.abort()

    def relay(self, data, trap=None):
        if trap and not trap.sprung.done():
            trap.strike()
            trap.sprung.set_result(None)
            if trap.cut:
                return self.cut()
        if not self.other.transport.is_closing():
            self.other.transport.write(data)


class _ClientEnd(_End):
    def __init__(self, tap):
        self._tap = tap

    def connection_made(self, transport):
        self.transport = transport
        self._early = []  # what came before Postgres answered
        self._tap.ends.add(self)
        self._dialling = asyncio.create_task(self._dial())

    def connection_lost(self, error):
        self._tap.ends.discard(self)
        self._dialling.cancel()
        super().connection_lost(error)

    async def _dial(self):
        loop = asyncio.get_running_loop()
        try:
            transport, end = await loop.create_connection(_ServerEnd, "127.0.0.1", self._tap.upstream_port)
        except OSError:
            return self.cut()
        end.transport, end.other, self.other = transport, self, end
        self.relay(b"".join(self._early))

    def data_received(self, data):
        trap = self._tap.trap
        if self.other is None:
            self._early.append(data)
        elif trap is None or trap.sprung.done() or trap.marker not in data:
            self.relay(data)
        elif trap.committed:
            self.other.awaited = trap
            self.relay(data)
        else:
            self.relay(data, trap)


class _ServerEnd(_End):
    awaited = None

    def data_received(self, data):
        trap = None
        if self.awaited and data.endswith(_COMMITTED):
            trap, self.awaited = self.awaited, None
        self.relay(data, trap)
