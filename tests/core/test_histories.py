import msgspec
import pytest

from projections import events as ev
from projections.email import FINAL, MOVES
from projections.evolve import fold
from projections.rows import decode_folded
from tests.core.world import World

SEEDS = 12_000


@pytest.fixture(scope="module")
def worlds():
    """Each judges the guarantee at every step, and raises at the first breach."""
    lived = []
    for seed in range(SEEDS):
        world = World(seed)
        try:
            for _ in range(world.random.choice([10, 40, 120])):
                world.step()
            world.calm_down()
        except Exception as error:
            error.add_note(
                f"seed {seed}:\n" + "\n".join(f"{at:%d %X} {event}" for event, at in world.history)
            )
            raise
        lived.append(world)
    return lived


def test_no_history_breaks_the_guarantee_or_strands_an_email(worlds):
    assert {world.email.state for world in worlds} == FINAL | {"review", "held"}
    permits = {
        event.permit for world in worlds for event, _ in world.history if isinstance(event, ev.AttemptStarted)
    }
    assert permits == {None, "idempotent", "ordered", "at_least_once"}

    seen = {(before, after) for world in worlds for before, after in world.moves if before != after}
    allowed = {(before, after) for before, afters in MOVES.items() for after in afters}
    assert allowed - seen == set(), "the table allows moves that nothing makes"

    for world in worlds[:1000]:
        stored = [
            (ev.decode_event(ev.TYPE_OF[type(e)], msgspec.json.encode(e)), at) for e, at in world.history
        ]
        assert fold(1, stored) == world.email == decode_folded(msgspec.json.encode(world.email))
