"""What the sections of the configuration file are built from."""

import ipaddress
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Protocol
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from daemon.errors import UserError

YEAR_SECONDS = 366 * 86400
Seconds = Annotated[float, Meta(gt=0, le=YEAR_SECONDS)]
Delay = Annotated[float, Meta(ge=0, le=YEAR_SECONDS)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Vendor = Literal["google", "microsoft"]
Reading = Literal["all", "headers", "none"]  # what a login may read of the mailbox
Tls = Literal["starttls", "implicit", "none"]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def has_secret(self, name: str) -> bool:
        return any(getattr(self, f"{name}_{source}") for source in ("file", "credential", "env"))

    def secret(self, name: str) -> str:
        """Reads `NAME_file`, `NAME_credential` or `NAME_env` afresh, so a corrected file needs no restart."""
        path, credential, variable = (getattr(self, f"{name}_{s}") for s in ("file", "credential", "env"))
        if sum(source is not None for source in (path, credential, variable)) != 1:
            raise UserError(f"set exactly one of {name}_file, {name}_credential and {name}_env")
        if variable is not None:
            if not os.environ.get(variable):
                raise UserError(f"{name}_env: the environment variable {variable} is not set")
            return os.environ[variable]
        if credential is not None:
            if "CREDENTIALS_DIRECTORY" not in os.environ:
                raise UserError(
                    f"{name}_credential works only under systemd, with LoadCredential=. "
                    "Run systemd/install.sh again, which adds that for each credential"
                )
            path = Path(os.environ["CREDENTIALS_DIRECTORY"], credential)
        return read_text(path, name).strip("\r\n")


class OAuth(Section, frozen=True, kw_only=True):
    """XOAUTH2 for SMTP and IMAP."""

    kind: Vendor = "google"
    credentials_file: Path | None = None
    credentials_credential: str | None = None
    credentials_env: str | None = None


class HasCredentials(Protocol):
    """A section with the setting `credentials`."""

    @property
    def credentials_file(self) -> Path | None: ...
    @property
    def credentials_credential(self) -> str | None: ...
    def secret(self, name: str) -> str: ...


class Login(NamedTuple):
    section: HasCredentials
    vendor: Vendor
    user: str
    scopes: list[str]  # it is useless without the first


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {what} from {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"cannot read {what} from {path}: it is not UTF-8") from None


def split_listen(listen: str, setting: str) -> tuple[str, int]:
    """The host and the port of a `listen` setting. Raises UserError."""
    with suppress(ValueError):
        address = urlsplit(f"//{listen}")
        if address.hostname and address.port is not None and address.netloc == listen and "@" not in listen:
            return address.hostname, address.port
    raise UserError(f'{setting}: {listen!r} is not a host and a port, like "127.0.0.1:8025"')


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_private_enough(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname or ""))
