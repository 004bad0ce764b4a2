"""Pause and resume."""

from litestar import Response, get, post
from litestar.response import Redirect

from daemon.store.intake import set_pause
from daemon.web.pages.frame import form_of, show
from daemon.web.site import Request, site_of


@get("/sending")
async def sending(request: Request) -> Response[str]:
    return await show(request, "sending.html")


@post("/sending")
async def change(request: Request) -> Redirect:
    form = await form_of(request)
    paused = form.get("action") != "resume"
    await set_pause(site_of(request).db, form.get("scope", ""), paused, form.get("reason"), request.user.name)
    return Redirect("/sending", status_code=303)


HANDLERS = (sending, change)
