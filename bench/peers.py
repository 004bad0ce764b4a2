"""What a Python user would assemble instead of sendledger, each tuned for throughput and with retries on.

    python -m bench.peers NAME DATABASE_URL SMTP_PORT [EMAILS]

With EMAILS it installs the peer's schema and queues that many. Without, it sends until it is stopped.
"""

import asyncio
import json
import logging
import os
import queue
import smtplib
import sys
import threading
import time
from datetime import timedelta
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText
from urllib.parse import urlsplit

import aiosmtplib
import uvloop

from bench.workload import CONNECTIONS, SENDER, email

TRIES = 20


def standard_mime(job):
    """email.mime, which is several times faster than EmailMessage."""
    message = MIMEMultipart("alternative")
    for name, value in (("From", SENDER), ("To", job["recipients"]), ("Subject", job["subject"])):
        message[name] = value
    for subtype, column in (("plain", "text_body"), ("html", "html_body")):
        message.attach(MIMEText(job[column], subtype, "utf-8"))
    return message.as_bytes()


def our_mime():
    """Lends a peer our encoder, to show how much of the lead is MIME alone."""
    from datetime import UTC, datetime

    from daemon.message.draft import Address, Draft, Outgoing
    from daemon.message.mime import build_mime

    def encode(job):
        to, mark = job["recipients"], os.urandom(16).hex()
        bodies = job["text_body"].encode(), job["html_body"].encode()
        draft = Draft(Address(SENDER), (Address(to),), (), (), (), job["subject"], *bodies)
        return build_mime(Outgoing(draft, mark, f"<{mark}@example.com>", datetime.now(UTC), (to,)))

    return encode


def async_sender(port, encode=standard_mime):
    """Over a fixed set of reused aiosmtplib connections."""
    free = asyncio.Queue()
    for _ in range(CONNECTIONS):
        free.put_nowait(
            aiosmtplib.SMTP(hostname="127.0.0.1", port=port, start_tls=False, local_hostname="peer")
        )

    async def send(job):
        client = await free.get()
        try:
            if not client.is_connected:
                await client.connect()
            await client.sendmail(SENDER, [job["recipients"]], encode(job))
        except BaseException:
            client.close()
            raise
        finally:
            free.put_nowait(client)

    return send


async def pgqueuer(url, port, emails, encode=standard_mime):
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries, QueueManager
    from pgqueuer.errors import RetryRequested

    queries = Queries(AsyncpgDriver(await asyncpg.connect(url)))
    if emails is not None:
        await queries.install()
        if emails:
            await queries.enqueue(
                ["mail"] * emails, [json.dumps(email(n)).encode() for n in range(emails)], [0] * emails
            )
        return
    manager, send = QueueManager(queries), async_sender(port, encode)

    @manager.entrypoint("mail")
    async def _(job):
        try:
            await send(json.loads(job.payload))
        except aiosmtplib.SMTPException as error:
            raise RetryRequested from error

    await manager.run(
        batch_size=100,
        max_concurrent_tasks=400,
        dequeue_timeout=timedelta(seconds=1),
        heartbeat_timeout=timedelta(seconds=3),
    )


def pgqueuer_our_mime(url, port, emails):
    return pgqueuer(url, port, emails, our_mime())


async def procrastinate(url, port, emails):
    from procrastinate import App, PsycopgConnector

    app, send = App(connector=PsycopgConnector(conninfo=url, min_size=8, max_size=8)), async_sender(port)

    @app.task(name="mail", retry=TRIES)
    async def mail(**job):
        await send(job)

    async def rescue():  # its documented way to get a killed worker's jobs back
        while True:
            await asyncio.sleep(1)
            for job in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=3):
                await app.job_manager.retry_job(job)

    async with app.open_async():
        if emails is not None:
            await app.schema_manager.apply_schema_async()
            await mail.batch_defer_async(*(email(n) for n in range(emails)))
            return
        worker = app.run_worker_async(
            concurrency=CONNECTIONS, fetch_job_polling_interval=0.5, update_heartbeat_interval=1
        )
        await asyncio.gather(worker, rescue())


def post_office(url, port, emails):
    import django
    from django.conf import settings
    from django.core.management import call_command

    parts = urlsplit(url)
    place = {"NAME": parts.path[1:], "USER": parts.username, "HOST": parts.hostname, "PORT": parts.port}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **place}},
        INSTALLED_APPS=["post_office"],
        TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
        EMAIL_HOST="127.0.0.1",
        EMAIL_PORT=port,
        USE_TZ=True,
        POST_OFFICE={
            "BATCH_SIZE": 500,
            "THREADS_PER_PROCESS": CONNECTIONS,
            "MAX_RETRIES": TRIES,
            "RETRY_INTERVAL": timedelta(0),
        },
    )
    django.setup()
    from post_office import mail

    if emails is not None:
        call_command("migrate", verbosity=0)
        mail.send_many(
            [
                {
                    "sender": SENDER, "recipients": [job["recipients"]], "subject": job["subject"],
                    "message": job["text_body"], "html_message": job["html_body"],
                }
                for job in map(email, range(emails))
            ]
        )  # fmt: skip
        return
    while True:
        if not any(mail.send_queued()):
            time.sleep(0.2)


def dbos(url, port, emails):
    from dbos import DBOS, DBOSClient

    DBOS(
        config={
            "name": "peer",
            "system_database_url": url,
            "application_version": "1",
            "log_level": "CRITICAL",
        }
    )
    free = queue.LifoQueue()  # its threads share as many connections as the others have
    for _ in range(CONNECTIONS):
        free.put(None)

    @DBOS.step(retries_allowed=True, interval_seconds=0.01, max_attempts=8)
    def send(job):
        message = standard_mime(job).replace(b"\n", b"\r\n")
        client, sound = free.get(), None
        try:
            client = client or smtplib.SMTP("127.0.0.1", port, "peer")
            client.sendmail(SENDER, [job["recipients"]], message)
            sound = client
        finally:
            free.put(sound)

    @DBOS.workflow(name="mail")
    def _(job):
        send(job)

    DBOS.launch()
    if emails is None:
        DBOS.register_queue("mail", worker_concurrency=100, polling_interval_sec=0.05)
        threading.Event().wait()
    DBOS.destroy()
    producer = DBOSClient(system_database_url=url)
    for n in range(emails):
        producer.enqueue({"queue_name": "mail", "workflow_name": "mail"}, email(n))
    producer.destroy()


PEERS = {peer.__name__: peer for peer in (pgqueuer, pgqueuer_our_mime, procrastinate, post_office, dbos)}

if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    name, url, port, *count = sys.argv[1:]
    started = PEERS[name](url, int(port), int(count[0]) if count else None)
    if asyncio.iscoroutine(started):
        uvloop.run(started)
