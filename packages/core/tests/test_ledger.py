"""The supervision state machine, against generated sequences of events."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from monarch._core.meshes.placement import Placement
from monarch._core.shape import Shape
from monarch._core.supervision.ledger import (
    ActorFailed,
    Ledger,
    ProcDied,
    Restarted,
    Seen,
    Spawned,
    Stopped,
)

PLACEMENT = Placement("procs", "procs", ("h0", "h1"), 2)
WHOLE = Shape.of({"n": 4})
MESHES = {
    "procs": ("procs", WHOLE),
    "low": ("actors", WHOLE.slice(n=slice(0, 2))),
    "middle": ("actors", WHOLE.slice(n=slice(1, 3))),
    "service": ("service", WHOLE),
}

ranks = st.integers(0, 3)
members = st.sampled_from([(uid, r) for uid in list(MESHES)[1:] for r in MESHES[uid][1].ranks()])
events = st.one_of(
    members.map(lambda m: ActorFailed(*m, "raised", 0.0)),
    members.map(lambda m: Restarted(*m)),
    ranks.map(lambda r: ProcDied(PLACEMENT.address(r), "killed", False, 0.0)),
    st.sampled_from(["low", "middle"]).map(Stopped),
)


def make_ledger():
    ledger = Ledger()
    for uid, (kind, shape) in MESHES.items():
        ledger.step(Spawned(uid, kind, PLACEMENT, shape))
    return ledger


@given(st.lists(events, max_size=40))
def test_every_failure_is_reported_once_and_only_while_it_matters(sequence):
    ledger = make_ledger()
    running, down = {"low", "middle"}, set()
    for event in sequence:
        reports = Counter((r.uid, r.rank) for r in ledger.step(event))
        hit = set()
        match event:
            case ActorFailed(uid, rank):
                hit = {(uid, rank)}
            case ProcDied((_, name)):
                rank = int(name[-1])
                hit = {(uid, rank) for uid in running if rank in MESHES[uid][1].ranks()}
            case Restarted(uid, rank):
                down.discard((uid, rank))
            case Stopped(uid):
                running.discard(uid)
        news = {member for member in hit - down if member[0] in running}
        down |= news
        assert {member for member in reports if member[0] != "procs"} == news
        assert set(reports.values()) <= {1}
        assert not (news and any(uid == "procs" for uid, _ in reports))


def test_a_death_with_no_actor_is_the_proc_meshs_and_a_stop_is_nobodys():
    ledger = make_ledger()
    death = ProcDied(PLACEMENT.address(3), "killed", False, 0.0)
    assert [(r.uid, r.rank) for r in ledger.step(death)] == [("procs", 3)]
    assert ledger.step(death) == []
    assert ledger.step(ProcDied(PLACEMENT.address(0), "stopped", True, 0.0)) == []


def test_an_error_that_was_received_covers_its_view_for_a_while():
    ledger = make_ledger()
    [early] = ledger.step(ActorFailed("low", 0, "raised", 0.0))
    ledger.step(Seen("low", "procs", MESHES["low"][1], 0.1))
    [soon] = ledger.step(ActorFailed("low", 1, "raised", 0.2))
    [elsewhere] = ledger.step(ActorFailed("middle", 1, "raised", 0.2))
    ledger.step(Restarted("low", 1))
    [again] = ledger.step(ActorFailed("low", 1, "raised", 0.3))
    assert [r.fault.seen for r in (early, soon, elsewhere, again)] == [True, True, False, False]
