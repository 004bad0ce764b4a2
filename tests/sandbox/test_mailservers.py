"""The real servers and the proxy that other tests rely on."""

import aiosmtplib
import pytest

from tests.support.mailservers import BOUNCING, REFUSED, MailServers
from tests.support.proxies import ReplySwallower


@pytest.fixture
def servers():
    with MailServers() as servers:
        yield servers


async def test_postfix_delivers_files_a_copy_and_bounces(servers):
    await servers.send(servers.address("alice"))
    await servers.send(BOUNCING)
    (bounce,) = await servers.wait_for("shop", 1)
    await servers.wait_until_delivered()
    assert b"Status: 5.1.1" in bounce
    assert [raw.endswith(b"\nHello\n") for raw in servers.messages("alice")] == [True]
    assert len(servers.messages("shop", "Sent")) == 2


async def test_postfix_needs_a_login_and_does_not_relay(servers):
    with pytest.raises(aiosmtplib.SMTPRecipientsRefused, match="Relay access denied"):
        await servers.send("someone@elsewhere.invalid")
    with pytest.raises(aiosmtplib.SMTPRecipientsRefused, match="No such user"):
        await servers.send(REFUSED)
    with pytest.raises(aiosmtplib.SMTPRecipientsRefused, match="Access denied"):
        await servers.send(servers.address("alice"), username=None, password=None)


@pytest.mark.parametrize("implicit", [False, True])
async def test_the_proxy_loses_the_reply_but_not_the_message(servers, implicit):
    port = servers.smtps_port if implicit else servers.smtp_port
    alice = servers.address("alice")
    proxy = ReplySwallower(port, servers.certificates, swallow=lambda n: n == 1, implicit_tls=implicit)
    async with proxy:
        with pytest.raises(aiosmtplib.SMTPServerDisconnected):
            await servers.send(
                alice, b"Subject: Big\r\n\r\n" + b".line\r\n" * 50_000, port=proxy.port, use_tls=implicit
            )
        await servers.send(alice, port=proxy.port, use_tls=implicit)
    await servers.wait_until_delivered()
    assert [reply[:3] for reply in proxy.swallowed] == [b"250"]
    assert sorted(raw.count(b"\n.line") for raw in servers.messages("alice")) == [0, 50_000]
