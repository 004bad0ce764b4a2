"""The queues of reviews and approvals, and the forms by which a person decides."""

import re
from collections.abc import Sequence

import anyio
from litestar import Response, get, post
from litestar.response import Redirect

from daemon.errors import UserError
from daemon.store import intake
from daemon.store.reading import Waiting, read_approvals, read_reviews
from daemon.web.emails import PathId, actions_for, visible_history
from daemon.web.pages.frame import MOST_IN_BULK, QueryId, form_of, show
from daemon.web.site import Request, site_of

VERDICT_SECONDS = 5
REVISABLE = ("recipients", "subject", "text_body", "html_body")


@get("/reviews")
async def reviews(request: Request, email: QueryId = 0, after: QueryId = 0) -> Response[str]:
    waiting = await read_reviews(site_of(request).db, MOST_IN_BULK + 1, after)
    return await _queue(request, "reviews.html", waiting, email, after)


@get("/approvals")
async def approvals(request: Request, email: QueryId = 0, after: QueryId = 0) -> Response[str]:
    waiting = await read_approvals(site_of(request).db, MOST_IN_BULK + 1, after)
    return await _queue(request, "approvals.html", waiting, email, after)


async def _queue(
    request: Request, template: str, waiting: list[Waiting], chosen: int, after: int
) -> Response[str]:
    """One email in full, by default the oldest, above the list."""
    chosen = chosen or (waiting[0].id if waiting else 0)
    history = await visible_history(request, chosen) if chosen else None
    return await show(
        request,
        template,
        waiting=waiting[:MOST_IN_BULK],
        more=len(waiting) > MOST_IN_BULK,
        after=after,
        history=history,
        actions=actions_for(request, history) if history else {},
    )


@post("/emails/{email_id:int}/requests")
async def decide(request: Request, email_id: PathId) -> Redirect:
    form = await form_of(request)
    back = form.get("back")
    seen = [(str(email_id), form.get("version", ""))]
    return await _ask(
        request, form, seen, back if back in ("/reviews", "/approvals") else f"/emails/{email_id}"
    )


@post("/reviews")
async def decide_many(request: Request) -> Redirect:
    ticked = [
        re.fullmatch(r"(\d+):(\d+)", str(value)) for value in (await request.form()).getall("email", [])
    ]
    seen = [(found[1], found[2]) for found in ticked if found]
    if not 0 < len(seen) <= MOST_IN_BULK:
        raise UserError(f"Tick the emails that this is for: at least one, and at most {MOST_IN_BULK}.")
    return await _ask(request, await form_of(request), seen, "/reviews")


async def _ask(
    request: Request, form: dict[str, str], seen: Sequence[tuple[str, str]], back: str
) -> Redirect:
    """`seen` has each email's id, and the version that the person saw. The ledger refuses a stale one."""
    if not form.get("request_key") or not all(version for _, version in seen):
        raise UserError("The form lacks its request key or the version seen. Load the page again.")
    db = site_of(request).db
    action, _, variant = form.get("action", "").partition(":")
    answers = []
    for email_id, version in seen:
        asked = intake.Request(
            key="{{#" + email_id + "}}",  # a plain #12 could be another email's key
            action=action,
            reason=form.get("reason"),
            actor=request.user.name,
            request_key=form["request_key"],
            version=version,
            digest=form.get("digest"),
            only_refused=str(variant == "only_refused"),
            **{name: form.get(name) for name in REVISABLE},
        )
        answer = await intake.make_request(db, asked)
        if answer.id is None:
            raise UserError(answer.detail)
        answers.append(answer)
    give_up_at = anyio.current_time() + VERDICT_SECONDS
    for answer in answers:
        await intake.await_verdict(db, answer, give_up_at - anyio.current_time())
    return Redirect(f"{back}?asked={'.'.join(str(answer.id) for answer in answers)}", status_code=303)


HANDLERS = (reviews, approvals, decide, decide_many)
