"""Answers people's requests, in the order in which they were made."""

from functools import partial

from daemon.store.database import DATABASE_ERRORS
from daemon.store.verdicts import WaitingRequest, record_verdict, waiting_requests
from daemon.workers.routes import setting_for
from daemon.workers.runtime import Runtime
from projections.decide.requests import answer

BATCH = 200


async def answer_requests(runtime: Runtime) -> None:
    async def step() -> float | None:
        if runtime.ledger_in_doubt:
            return None
        waiting = await waiting_requests(runtime.db, BATCH)
        failures: dict[int, Exception] = {}  # by email, whose later requests must keep their turn
        for request in waiting:
            try:
                if request.email_id not in failures and not await _answer(runtime, request):
                    return None
            except DATABASE_ERRORS:
                raise
            except Exception as error:  # a request that cannot be judged holds up no other email
                failures[request.email_id] = error
        if waiting:
            runtime.ring("send")  # a waiting request keeps its email from being claimed
        if failures:
            raise next(iter(failures.values()))
        return 0 if waiting else None

    await runtime.work("answerer", step, topic="request")


async def _answer(runtime: Runtime, waiting: WaitingRequest) -> bool:
    """False if all requests must wait, because what looks unsent may have gone."""
    ledger = runtime.ledger
    while email := (await ledger.load([waiting.email_id])).get(waiting.email_id) or await ledger.refold(
        waiting.email_id
    ):
        if await runtime.doubts_what_it_read():
            return False
        decision = partial(
            answer,
            request_id=waiting.id,
            requested_by=waiting.actor,
            request=waiting.request,
            setting=setting_for(runtime.config, email),
        )
        change = ledger.decide(email, decision)
        if change is None or await record_verdict(ledger, change):
            break
    return True
