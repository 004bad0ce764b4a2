"""OAuth 2.0 access tokens from Google and Microsoft."""

from daemon.oauth.credentials import TokenError
from daemon.oauth.tokens import TokenSource, mail_tokens

__all__ = ["TokenError", "TokenSource", "mail_tokens"]
