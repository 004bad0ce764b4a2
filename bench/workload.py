"""The email that the benchmarks send: text and HTML, 5 kB in all, not plain ASCII."""

import base64
import json
import random

SENDER = "shop@example.com"
CONNECTIONS = 16
TEXT = "Grüß dich, Noor. Your parcel left our warehouse and is due on Friday.\n" * 20
HTML = "<p>Grüß dich, Noor. Your parcel <b>left our warehouse</b> and is due on Friday.</p>\n" * 42


def email(number):
    subject = f"Order {number}"
    return {
        "recipients": f"user{number}@example.com",
        "subject": subject,
        "text_body": TEXT,
        "html_body": HTML,
    }


def attachment(size):
    """The column `attachments`, with one file that does not compress."""
    content = base64.b64encode(random.Random(1).randbytes(size)).decode()
    return json.dumps([{"filename": "scan.pdf", "content": content}])
