"""What every job class must do. A test module subclasses `JobContract` and gives it a `rig`."""

import contextlib
import json
import os
import textwrap
from pathlib import Path

import psutil
import pytest
from rigs.cluster import ROOT

PRELUDE = """
import json, os, socket, sys
from monarch.actor import Actor, endpoint
from monarch.job import *

class Probe(Actor):
    @endpoint
    def where(self):
        return socket.gethostname()

    @endpoint
    def ask(self, other):
        return other.where.call_one().get()

def report(**values):
    print("REPORT", json.dumps(values), flush=True)
"""


def reported(output):
    (line,) = [line for line in output.splitlines() if line.startswith("REPORT ")]
    return json.loads(line.removeprefix("REPORT "))


def program(*parts):
    return "\n".join([PRELUDE, *map(textwrap.dedent, parts)])


class JobContract:
    plugin = None
    """The name of the job's entry point."""

    host_names = None
    """The hosts' own names in rank order, where the rig fixes them."""

    def definition(self, rig):
        """Return the source of `make(meshes, broken=False)`. A broken job cannot start."""
        raise NotImplementedError

    @pytest.fixture
    def folder(self, tmp_path):
        folder = tmp_path / 'it\'s a "dir" $HOME 100%j'
        folder.mkdir()
        return folder

    @pytest.fixture
    def run(self, rig, folder):
        def run(text, **options):
            return rig.script(program(self.definition(rig), text), folder, **options)

        return run

    def test_a_job_outlives_its_script_and_a_rerun_finds_it(self, rig, run, folder):
        use = f"""
            job = make(dict(first=1, second=1))
            assert isinstance(job, find_job({self.plugin!r})) and not job.active
            state = job.state()
            assert job.active and list(state.meshes) == ["first", "second"]
            a, b = (mesh.spawn_procs().spawn("probe", Probe) for mesh in state.meshes.values())
            hosts = [a.where.call_one().get(), a.ask.call_one(b).get()]
            state.first.stop().get()
            again = job.state().first.spawn_procs().spawn("probe", Probe)
            assert again.where.call_one().get() == hosts[0]
            report(id=job.apply_id, hosts=hosts, secret=job.secret)
            """
        first = run(use)
        seen = reported(first.stdout)
        assert self.host_names in (None, seen["hosts"]), seen
        assert len(rig.workers()) >= 2
        assert (folder / ".monarch/job_state.pkl").stat().st_mode & 0o777 == 0o600

        texts = [first.stderr, *(" ".join(p.info["cmdline"] or ()) for p in _processes())]
        texts += [*_logs(folder), *_logs(rig.folder)]
        assert not any(seen["secret"] in text for text in texts)

        second = run(use + "job.kill(); assert not job.active and not job.alive(); job.kill()")
        assert reported(second.stdout) == seen
        assert "Unhandled" not in second.stderr, second.stderr
        rig.wait_until_released()

    def test_a_failed_start_says_why_and_releases_everything(self, rig, run, folder):
        done = run("make(dict(first=1, second=1), broken=True).state()", check=False)
        error = done.stderr.partition("\nRuntimeError: ")
        assert done.returncode == 1 and error[1], done.stderr
        assert "no-such" in error[2], done.stderr
        assert not (folder / ".monarch/job_state.pkl").exists()
        rig.wait_until_released()

    def test_the_training_example_runs_on_two_hosts(self, rig, run):
        done = run(
            f"""
            job = make(dict(trainers=2))
            {TRAIN}
            try:
                result = train(job.state(None).trainers, procs_per_host=1, steps=10, progress=False)
            finally:
                job.kill()
            report(losses=result.losses)
            """
        )
        check_training(done)
        rig.wait_until_released()


TRAIN = f"sys.path.insert(0, {str(ROOT / 'docs/examples')!r}); from train import train"


def check_training(done):
    losses = reported(done.stdout)["losses"]  # The example is seeded.
    assert len(losses) == 10 and losses[-1] < losses[0], losses


def _processes():
    return psutil.process_iter(["cmdline"])


def _logs(top):
    for parent, _, names in os.walk(top):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):  # Schedulers tidy up as we look.
                if path.suffix in (".log", ".out", ".err"):
                    yield path.read_text(errors="replace")
