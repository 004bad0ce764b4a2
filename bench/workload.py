"""The email that the benchmarks send: text and HTML, 5 kB in all, not plain ASCII."""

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
