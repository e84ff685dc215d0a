import os
import subprocess
import sys
from pathlib import Path

import pytest

from monarch.actor import Actor, ProcMesh, current_rank, endpoint
from monarch.allocator import AllocConstraints, AllocSpec, LocalAllocator, ProcessAllocator

BOOTSTRAP = ["-m", "monarch.bootstrap_main"]


class Reporter(Actor):
    @endpoint
    def report(self):
        return dict(current_rank()), os.getpid(), os.environ.get("GIVEN"), os.environ.get("SET_UP")


def spec(**dims):
    return AllocSpec(AllocConstraints(), **dims)


async def test_local_ranks_live_in_this_process_in_keyword_order():
    alloc = await LocalAllocator().allocate(spec(replicas=2, gpus=2))
    async with await ProcMesh.from_alloc(alloc) as procs:
        reporters = await procs.spawn("reporter", Reporter)
        points, pids, _, _ = zip(*(await reporters.report.call()).values(), strict=True)
    assert list(points) == [{"replicas": r, "gpus": g} for r in (0, 1) for g in (0, 1)]
    assert set(pids) == {os.getpid()}
    with pytest.raises(RuntimeError, match="Alloc object already been used"):
        ProcMesh.from_alloc(alloc)


@pytest.mark.parametrize(
    "command",
    [(sys.executable, BOOTSTRAP), (Path(sys.executable).with_name("monarch_bootstrap"), None)],
)
def test_each_rank_runs_the_program(command, patience):
    def setup():
        os.environ["SET_UP"] = str(current_rank().rank)

    alloc = ProcessAllocator(*command, {"GIVEN": "a 'b' $c"}).allocate(spec(gpus=2)).get(patience)
    procs = ProcMesh.from_alloc(alloc, setup).get(patience)
    reports = procs.spawn("reporter", Reporter).report.call().get(patience).values()
    procs.stop().get(patience)
    assert [report[2:] for report in reports] == [("a 'b' $c", "0"), ("a 'b' $c", "1")]
    assert len({os.getpid(), *(report[1] for report in reports)}) == 3


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (("no-such-program",), "could not run 'no-such-program'"),
        (
            (sys.executable, BOOTSTRAP, {"MONARCH_ERROR_DURING_BOOTSTRAP_FOR_TESTING": "1"}),
            "Error during bootstrap for testing",
        ),
    ],
)
def test_a_program_that_cannot_serve_says_why(arguments, phrase, patience):
    alloc = ProcessAllocator(*arguments).allocate(spec(gpus=1)).get(patience)
    with pytest.raises(RuntimeError, match=phrase):
        ProcMesh.from_alloc(alloc).get(patience)


def test_the_entry_point_explains_itself_when_run_by_hand(patience):
    done = subprocess.run([sys.executable, *BOOTSTRAP], capture_output=True, timeout=patience)
    assert done.returncode == 1
    assert b"Give it to an allocator" in done.stderr


@pytest.mark.parametrize(
    ("action", "error", "phrase"),
    [
        (lambda: spec(), ValueError, "at least one dimension"),
        (lambda: spec(gpus=0), ValueError, "at least 1"),
        (lambda: AllocSpec({"gpus": 2}), TypeError, "AllocConstraints first"),
        (lambda: AllocConstraints({"rack": 3}), TypeError, "strings to strings"),
        (lambda: ProcessAllocator("python", "-m x"), TypeError, "a list of its arguments"),
    ],
)
def test_bad_requests_are_refused(action, error, phrase):
    with pytest.raises(error, match=phrase):
        action()


def test_other_import_paths_give_the_same_classes():
    import monarch
    from monarch._rust_bindings.hyperactor_extension import alloc as june
    from monarch._rust_bindings.monarch_hyperactor import alloc as july
    from monarch._src.actor import allocator

    assert june.AllocSpec is july.AllocSpec is AllocSpec
    assert monarch.LocalAllocator is allocator.LocalAllocator is LocalAllocator
    assert monarch.ProcessAllocator is ProcessAllocator
