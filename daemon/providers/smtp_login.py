"""Connecting, TLS and login, which aiosmtplib does. Whatever fails here is the account's fault."""

import asyncio
import ssl
from functools import cached_property
from typing import cast

import aiosmtplib
from msgspec import Struct

from daemon.config import SmtpAccount
from daemon.errors import UserError
from daemon.oauth import TokenError, TokenSource, mail_tokens
from daemon.providers.smtp_replies import answered
from daemon.providers.smtp_wire import GARBLED, Reply, Wire
from projections.outcomes import NotAccepted, Stage

_PORTS = {"implicit": 465, "starttls": 587, "none": 25}


class Link(Struct, frozen=True):
    """A connection that is ready for mail, and what its server offers."""

    wire: Wire
    pipelining: bool
    smtputf8: bool
    eight_bit: bool
    max_bytes: int | None  # None: SIZE is not offered; 0: it is, with no limit


class Dialer:
    def __init__(self, account: SmtpAccount) -> None:
        self.account = account
        self.port = account.port or _PORTS[account.tls]
        self.username = account.username
        if self.username is None and (account.oauth or account.has_secret("password")):
            self.username = account.sender_parts[1]
        self._helo = account.helo
        self._tokens = mail_tokens(account.oauth, self.username) if account.oauth and self.username else None

    def password(self) -> str | None:
        return self.account.secret("password") if self.username and not self._tokens else None

    async def dial(self) -> Link | NotAccepted:
        stage: Stage = "connect"
        client = link = None
        try:
            client = self._client()
            await self._connect(client)
            stage = "login"
            if self._tokens:
                await self._log_in_with_token(client, self._tokens)
            elif self.username:
                await client.login(self.username, self.account.secret("password"))
            link = _take_over(client)
            return link
        except (aiosmtplib.SMTPException, OSError, ValueError, UserError, TokenError) as error:
            return _failure(error, stage)
        finally:
            if link is None and client and client.transport:
                cast(asyncio.Transport, client.transport).abort()

    async def aclose(self) -> None:
        if self._tokens:
            await self._tokens.aclose()

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.account.ca_file)
        except OSError as error:
            raise UserError(f"cannot use ca_file {self.account.ca_file}: {error.strerror}") from None

    def _client(self) -> aiosmtplib.SMTP:
        account = self.account
        return aiosmtplib.SMTP(
            hostname=account.host,
            port=self.port,
            local_hostname=self._helo,
            timeout=account.timeout_seconds,
            use_tls=account.tls == "implicit",
            start_tls=False,
            tls_context=None if account.tls == "none" else self._tls_context,
        )

    async def _connect(self, client: aiosmtplib.SMTP) -> None:
        await client.connect()
        self._helo = client.local_hostname  # finding it takes a thread and a name look-up
        await _greet(client)
        if self.account.tls == "starttls":
            if not client.supports_extension("starttls"):
                raise UserError('the server does not offer STARTTLS, which tls = "starttls" requires')
            await client.starttls()
            await _greet(client)

    async def _log_in_with_token(self, client: aiosmtplib.SMTP, tokens: TokenSource) -> None:
        try:
            await client.auth_xoauth2(self.username or "", await tokens.token())
        except aiosmtplib.SMTPAuthenticationError:
            tokens.invalidate()  # it may have been revoked before its time
            if not client.is_connected:
                raise
            await client.auth_xoauth2(self.username or "", await tokens.token())


async def _greet(client: aiosmtplib.SMTP) -> None:
    try:
        await client.ehlo()
    except aiosmtplib.SMTPHeloError as error:
        if error.code < 500 or not client.is_connected:
            raise
        await client.helo()


def _take_over(client: aiosmtplib.SMTP) -> Link:
    if client.transport is None or client.transport.is_closing():
        raise aiosmtplib.SMTPServerDisconnected("Connection lost")
    offers = client.esmtp_extensions
    max_bytes = None
    if "size" in offers:
        max_bytes = int(offers["size"]) if offers["size"].strip().isdecimal() else 0
    wire = Wire(cast(asyncio.Transport, client.transport))
    return Link(wire, "pipelining" in offers, "smtputf8" in offers, "8bitmime" in offers, max_bytes)


def _failure(error: Exception, stage: Stage) -> NotAccepted:
    origin = error.__cause__ or error
    text = str(error)
    if isinstance(error, aiosmtplib.SMTPResponseException):
        text = f"{error.code} {error.message}" if error.code > 0 else error.message
        cause = answered(Reply(max(error.code, GARBLED), text))
    elif isinstance(error, UserError | TokenError):
        cause, text = text, ""
    elif isinstance(origin, ssl.SSLCertVerificationError):
        cause = f"the server's certificate was not trusted: {origin.verify_message}"
    elif isinstance(origin, ssl.SSLError):
        cause = "TLS could not be negotiated: check the port and the tls setting"
    elif isinstance(error, TimeoutError):
        cause = "the server did not answer in time"
    else:
        cause = "could not connect to the server" if stage == "connect" else "could not log in"
    storable = text.encode(errors="replace").decode().replace("\0", "\ufffd")
    return NotAccepted("account", stage, cause, storable)
