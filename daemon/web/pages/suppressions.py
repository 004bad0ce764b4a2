"""The suppression list."""

from collections import Counter
from typing import Annotated

from litestar import Response, get, post
from litestar.params import FromQuery, QueryParameter

from daemon.message.address_lists import read_addresses
from daemon.store import suppressions
from daemon.store.suppressions import SuppressionResult
from daemon.web.pages.frame import form_of, show
from daemon.web.site import Request, site_of

PAGE = 50


@get("/suppressions")
async def listing(
    request: Request, q: FromQuery[str] = "", offset: Annotated[int, QueryParameter(ge=0, le=2**31)] = 0
) -> Response[str]:
    return await _show(request, q, offset, [])


@post("/suppressions", status_code=200)
async def change(request: Request) -> Response[str]:
    """Answers with the list itself, to say which lines were refused. Posting again changes nothing."""
    form, db, actor = await form_of(request), site_of(request).db, request.user.name
    reason = form.get("reason", "")
    if form.get("action") == "lift":
        results = [await suppressions.lift_suppression(db, form.get("address", ""), reason, actor)]
    else:
        listed = read_addresses(form.get("addresses", "").removeprefix("\ufeff"))
        entries = [(entry.address, entry.reason or reason) for entry in listed]
        results = await suppressions.import_suppressions(db, entries, actor)
    return await _show(request, "", 0, results)


async def _show(request: Request, q: str, offset: int, results: list[SuppressionResult]) -> Response[str]:
    return await show(
        request,
        "suppressions.html",
        q=q,
        offset=offset,
        page=await suppressions.list_suppressions(site_of(request).db, q, limit=PAGE, offset=offset),
        outcomes=Counter(result.outcome for result in results),
        refused=[result for result in results if result.outcome == "refused"],
    )


HANDLERS = (listing, change)
