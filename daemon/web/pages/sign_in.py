"""Exchanges a token for a session."""

from litestar import Response, get, post
from litestar.response import Redirect

from daemon.store import tokens
from daemon.web.access import COOKIE, OPEN, READERS
from daemon.web.pages.frame import form_of
from daemon.web.rendering import render
from daemon.web.site import Request, site_of


@get("/sign-in", opt=OPEN)
async def form() -> Response[str]:
    return render("sign_in.html", problem=None)


@post("/sign-in", opt=OPEN, request_max_body_size=2000)
async def sign_in(request: Request) -> Response[str]:
    site = site_of(request)
    client = request.client.host if request.client else ""
    if seconds := site.sign_ins.attempt(client):
        refusal = render("sign_in.html", 429, problem=f"Too many attempts. Try again in {seconds} seconds.")
        refusal.set_header("Retry-After", str(seconds))
        return refusal
    token = (await form_of(request)).get("token", "").strip()
    holder = await tokens.holder_of_token(site.db, token)
    if holder is None:
        return render("sign_in.html", 401, problem="That token is not valid. It may have been revoked.")
    site.sign_ins.succeeded(client)
    if holder.role not in READERS["roles"]:
        return render(
            "sign_in.html", 403, problem="A producer's token only submits emails. It opens no page."
        )
    response = Redirect("/", status_code=303)
    response.set_cookie(
        COOKIE,
        await tokens.begin_session(site.db, token),
        httponly=True,
        samesite="lax",
        secure=request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:"),
    )
    return response


@post("/sign-out", opt=READERS)
async def sign_out(request: Request) -> Redirect:
    await tokens.end_session(site_of(request).db, request.cookies.get(COOKIE, ""))
    response = Redirect("/sign-in", status_code=303)
    response.delete_cookie(COOKIE)
    return response


HANDLERS = (form, sign_in, sign_out)
