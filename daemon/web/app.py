"""Puts the routes, the access check and the protective headers together."""

from pathlib import Path
from typing import Any

from litestar import Litestar, Response, Router
from litestar.datastructures import CacheControlHeader, State
from litestar.exceptions import NotAuthorizedException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.static_files import create_static_files_router
from litestar.types import Message, Scope

from daemon.web import monitoring, webhooks
from daemon.web.access import MOST_FORM_BYTES, OPEN, admit, is_page
from daemon.web.api import audit as audit_api
from daemon.web.api import routes as api
from daemon.web.pages import (
    accounts,
    audit,
    bulk,
    decisions,
    drafts,
    emails,
    overview,
    sending,
    sign_in,
    suppressions,
)
from daemon.web.problems import answer_error
from daemon.web.rendering import render
from daemon.web.resend import errors as resend_errors
from daemon.web.resend import routes as resend
from daemon.web.site import Request, Site

# A response that needs another value sets its own.
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # with none at all, a browser sends its forms with `Origin: null`
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_FOR_PAGES = [(name.lower().encode(), value.encode()) for name, value in HEADERS.items()]
_FOR_DATA = [header for header in _FOR_PAGES if header[0] in (b"x-content-type-options", b"cache-control")]


async def _protect(message: Message, scope: Scope) -> None:
    if message["type"] == "http.response.start":
        own = list(message["headers"])
        names = {name for name, _ in own}
        wanted = _FOR_PAGES if is_page(scope["path"]) else _FOR_DATA
        message["headers"] = own + [header for header in wanted if header[0] not in names]


def _answer_error(request: Request, error: Exception) -> Response[Any]:
    for_resend = request.scope["path"].split("/")[1] == "resend"
    return (resend_errors.answer_error if for_resend else answer_error)(request, error)


def _too_large(request: Request, error: Exception) -> Response[str]:
    most = request.route_handler.resolve_request_max_body_size()
    message = f"Nothing was done: a form holds at most {most:,} bytes. The command line takes larger files."
    return render("error.html", 413, title="Too large", message=message, field=None)


def build_app(site: Site) -> Litestar:
    modules = (overview, accounts, emails, decisions, bulk, drafts, sending, suppressions, audit, sign_in)
    large_forms = Router(
        "/",
        route_handlers=[decisions.decide, suppressions.add],
        request_max_body_size=site.config.web.max_body_bytes,
    )
    pages = Router(
        "/",
        route_handlers=[large_forms, *(handler for module in modules for handler in module.HANDLERS)],
        include_in_schema=False,
        exception_handlers={NotAuthorizedException: sign_in.ask_to_sign_in, 413: _too_large},
        request_max_body_size=min(MOST_FORM_BYTES, site.config.web.max_body_bytes),
    )
    static = create_static_files_router(
        "/static", [Path(__file__).parent / "static"], opt=OPEN, cache_control=CacheControlHeader(max_age=300)
    )
    return Litestar(
        [
            api.router,
            audit_api.router,
            resend.router,
            monitoring.health,
            monitoring.metrics,
            webhooks.provider,
            pages,
            static,
        ],
        before_request=admit,  # as a guard it would cost a copy of the handler for each request
        before_send=[_protect],
        exception_handlers={Exception: _answer_error},
        request_max_body_size=site.config.web.max_body_bytes,
        state=State({"site": site}),
        logging_config=None,  # Litestar's would take over the root logger, and log what exceptions quote
        debug=False,
        openapi_config=OpenAPIConfig(
            title="sendledger",
            version="1",
            description="Sends each intended email once, and can prove what happened to it.",
            use_handler_docstrings=True,
            components=Components(security_schemes={"token": SecurityScheme(type="http", scheme="bearer")}),
            security=[{"token": []}],
            openapi_router=Router("/v1", route_handlers=[], opt=OPEN, include_in_schema=False),
            render_plugins=[JsonRenderPlugin()],
        ),
    )
