"""Who may do what. A handler names its roles in `opt`; one that names none is for operators only."""

import hashlib
import hmac

from litestar.datastructures import FormMultiDict
from litestar.exceptions import NotAuthorizedException, PermissionDeniedException

from daemon.app.tokens import caller_of_session
from daemon.web.site import Request, site_of

COOKIE = "sendledger_session"
MOST_FORM_BYTES = 2_000_000

OPEN = {"roles": None}
ANY_ROLE = {"roles": ("producer", "operator", "auditor")}
SUBMITTERS = {"roles": ("producer", "operator")}
READERS = {"roles": ("operator", "auditor")}
# A token with a producer may use these too, and is then held to that producer's emails.
FOLLOWERS = {"roles": ("operator", "auditor"), "named_producers": True}
REQUESTERS = {"roles": ("operator",), "named_producers": True}


class FormWithoutSession(NotAuthorizedException):
    """A form came after the session that it was drawn for. `csrf` is that of the browser's newer one, if any."""

    def __init__(self, given: FormMultiDict, csrf: str = "") -> None:
        super().__init__()
        self.given = given
        self.csrf = csrf


def is_page(path: str) -> bool:
    return path.split("/")[1] not in ("v1", "resend", "metrics", "healthz", "webhooks")


async def admit(request: Request) -> None:
    """Runs before the body is read. The API takes no cookie, so no other site can make a browser call it."""
    options = request.route_handler.opt
    page, writes = is_page(request.scope["path"]), request.method not in ("GET", "HEAD")
    if page and writes and _comes_from_elsewhere(request):
        raise PermissionDeniedException("This form was sent from another site.")
    roles = options.get("roles", ("operator",))
    if roles is None:
        return
    db = site_of(request).db
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    holder, csrf = None, ""
    if scheme.lower() == "bearer":
        holder = await site_of(request).tokens.caller_of(token.strip())
    elif page and (session := request.cookies.get(COOKIE)):
        holder = await caller_of_session(db, session)
        csrf = hashlib.sha256(f"csrf:{session}".encode()).hexdigest()
    if holder is None:
        if page and writes:
            # No more is read from a stranger than signing in can carry.
            if (request.content_length or 0) > MOST_FORM_BYTES or "transfer-encoding" in request.headers:
                raise PermissionDeniedException("Nothing was done: your session had ended. Sign in again.")
            raise FormWithoutSession(await request.form())
        raise NotAuthorizedException(
            "give a valid token, as `Authorization: Bearer TOKEN`", headers={"WWW-Authenticate": "Bearer"}
        )
    request.scope["user"], request.scope["auth"] = holder, csrf
    producers_too = options.get("named_producers")
    if holder.role not in roles and not (producers_too and holder.producer):
        other = " A token made with --producer may do it for its own emails." if producers_too else ""
        raise PermissionDeniedException(
            f"This needs the role {' or '.join(roles)}, and the token's is {holder.role}.{other}"
        )
    if csrf and writes:
        given = await request.form()
        if not hmac.compare_digest(str(given.get("csrf", "")).encode(errors="replace"), csrf.encode()):
            raise FormWithoutSession(given, csrf)


def _comes_from_elsewhere(request: Request) -> bool:
    """Browsers send Sec-Fetch-Site only to https and loopback, and Origin with every form."""
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
