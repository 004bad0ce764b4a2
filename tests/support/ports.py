"""Loopback ports for servers that start later, or go down and come back."""

import secrets
import socket
from contextlib import suppress

# Below those that the kernel hands out, so that no other socket gets one while its server is away.
_CANDIDATES = range(12000, 32000)
_given = set()


def free_port():
    while True:
        port = secrets.choice(_CANDIDATES)  # not seeded, since other processes choose too
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _given:
                _given.add(port)
                return port
