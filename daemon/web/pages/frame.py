"""What every signed-in page shares: its navigation, its banners and the verdicts of the form before it."""

import re
import secrets
from typing import Annotated

from litestar import Response
from litestar.params import QueryParameter

from daemon.store.lookups import read_requests
from daemon.store.reading import Status, read_status
from daemon.web.access import reads_mail
from daemon.web.emails import LARGEST_ID
from daemon.web.monitoring import problems_of
from daemon.web.rendering import render
from daemon.web.site import Request, site_of
from daemon.workers.heartbeat import HOLDS

MOST_IN_BULK = 200
QueryId = Annotated[int, QueryParameter(ge=0, le=LARGEST_ID)]


async def show(
    request: Request, template: str, status: Status | None = None, **context: object
) -> Response[str]:
    site, operator = site_of(request), reads_mail(request.user)
    status = status or await read_status(site.db)
    hold = status.hold or site.runtime.hold
    # A form redirects with its requests' ids, so that no link can put words of its own on the page.
    asked = [int(n) for n in re.findall(r"[0-9]{1,18}", request.query_params.get("asked", ""))[:MOST_IN_BULK]]
    return render(
        template,
        holder=request.user,
        operator=operator,
        csrf=request.auth,
        request_key=f"page-{secrets.token_hex(6)}",
        path=request.scope["path"],
        config=site.config,
        status=status,
        hold=HOLDS.get(hold) if hold and hold != "all" else None,
        problems=problems_of(site),
        verdicts=await read_requests(site.db, asked) if asked and operator else [],
        **context,
    )


async def form_of(request: Request) -> dict[str, str]:
    """With the line ends that the person typed: a browser sends each as CR LF."""
    return {name: str(value).replace("\r\n", "\n") for name, value in (await request.form()).items()}
