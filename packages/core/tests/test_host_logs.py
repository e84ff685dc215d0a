"""What procs print reaches the controller: labelled, whole, merged on request, and bounded."""

import re
import tempfile
import textwrap

import pytest

from monarch._core.logs.printer import Printer

PRELUDE = """
import logging, os, sys, monarch.actor
from monarch.actor import *

class Probe(Actor):
    @endpoint
    def run(self, function):
        return function()

def remote_host():
    address = ChannelAddr.any(ChannelTransport.Unix)
    start_worker_loop_forever(address=address)
    return attach_to_workers(workers=[address])

def spawn(host, count):
    procs = host.spawn_procs({"n": count}, name="team")
    return procs, procs.spawn("probe", Probe).run

monarch.actor.unhandled_fault_hook = lambda failure: None
"""


@pytest.fixture
def program(run_script):
    return lambda text: run_script(PRELUDE + textwrap.dedent(text))


def test_local_output_is_plain_and_in_order_with_the_controllers(program):
    done = program(
        """
        _, run = spawn(this_host(), 1)
        for step in range(3):
            run.call(lambda: print("proc", step)).get()
            print("controller", step, flush=True)
        run.call(lambda: sys.stderr.write("no newline é")).get()
        """
    )
    assert done.stdout == "".join(f"proc {step}\ncontroller {step}\n" for step in range(3))
    assert done.stderr == "no newline é"


def test_remote_output_is_labelled_whole_and_outlives_a_crash(program):
    done = program(
        """
        def chatter():
            for step in range(200):
                for part in (b"step ", b"%d" % step, b"\\n"):
                    os.write(1, part)
            logging.warning("careful")

        _, run = spawn(remote_host(), 2)
        run.call(chatter).get()
        run.mesh.slice(n=1).run.call(lambda: (os.write(2, b"dying"), os._exit(1))).exception()
        """
    )
    for rank in range(2):
        lines = [line for line in done.stdout.splitlines() if line.startswith(f"[team {rank}] ")]
        assert lines == [f"[team {rank}] step {step}" for step in range(200)]
        assert re.search(rf"^\[team {rank}\] .*\[actor=probe.*\] careful$", done.stderr, re.M)
    assert "[team 1] dying\n" in done.stderr


def test_logging_option_labels_merges_and_sets_the_level(program):
    done = program(
        """
        procs, run = spawn(this_host(), 3)
        run.call(lambda: logging.getLogger("x").info("hidden")).get()
        procs.logging_option(stream_to_client=True, aggregate_window_sec=1000).get()
        run.call(lambda: print("shard 7", os.getpid())).get()
        run.call(lambda: logging.getLogger("x").info("shown")).get()
        procs.logging_option(stream_to_client=True, level=logging.ERROR).get()
        run.mesh.slice(n=2).run.call(lambda: (print("alone"), logging.warning("hidden"))).get()
        procs.logging_option(stream_to_client=False).get()
        run.mesh.slice(n=2).run.call(lambda: print("plain")).get()
        """
    )
    assert re.fullmatch(
        r"\[team 0-2\] \[3 similar log lines\] shard 7 \d+\n\[team 2\] alone\nplain\n", done.stdout
    )
    assert re.fullmatch(r"\[team 0-2\] \[3 similar log lines\] .*shown\n", done.stderr)


def test_logging_option_refuses_what_makes_no_sense():
    from monarch.actor import this_host

    procs = this_host().spawn_procs(bootstrap=int)
    with pytest.raises(RuntimeError, match="cannot set aggregate window"):
        procs.logging_option(aggregate_window_sec=1)
    with pytest.raises(ValueError, match="positive"):
        procs.logging_option(stream_to_client=True, aggregate_window_sec=-1)
    with pytest.raises(ValueError, match="level"):
        procs.logging_option(level="LOUD")


def test_a_flood_stalls_nothing_and_says_what_was_dropped(program):
    done = program(
        """
        import threading

        class Stuck:
            released, size = threading.Event(), 0
            def write(self, text):
                self.released.wait()
                self.size += len(text.replace("[team 0] ", ""))
                self.last = text
            def flush(self): pass

        def flood():
            for _ in range(40):
                os.write(1, (b"x" * 1023 + b"\\n") * 1024)
            print("the end")

        sys.stdout = stuck = Stuck()
        procs, run = spawn(remote_host(), 1)
        run.call(flood).get()
        assert run.call_one(lambda: 1).get() == 1
        stuck.released.set()
        shutdown_context().get()
        assert stuck.last.endswith("the end\\n")
        print(stuck.size, file=sys.__stdout__)
        """
    )
    counts = re.findall(r"\[team 0\] monarch dropped ([\d,]+) bytes of stdout", done.stderr)
    dropped = sum(int(count.replace(",", "")) for count in counts)
    assert dropped > 20 << 20
    # A line that the gap cut in two is not counted.
    assert 0 <= (40 << 20) + len("the end\n") - dropped - int(done.stdout) < 64 << 10


def test_output_appears_in_the_running_cell_of_a_notebook():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    from jupyter_client import AsyncKernelManager

    say = """
await run.call(lambda: print("cell {}"))
await procs.logging_option(stream_to_client=True)  # Its answer follows the output.
monarch._core.runtime.client.client.printer.flush(120)
"""
    cells = [PRELUDE + "procs, run = spawn(this_host(), 1)" + say.format(0), say.format(1)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")
        runner = nbclient.NotebookClient(notebook, km=manager, timeout=120, startup_timeout=120)
        runner.execute(cleanup_kc=True)
    for index, cell in enumerate(notebook.cells):
        assert [output.get("text") for output in cell.outputs] == [f"[team 0] cell {index}\n"]


def test_lines_survive_being_cut_anywhere(capsys):
    data = "naïve\r\n10%\r100%\n\nlast".encode() + b"\xff"
    for cut in range(len(data)):
        printer = Printer("here", print)
        for piece, last in ((data[:cut], False), (data[cut:], True)):
            printer._print("there", (("uid", None, 4, 1), 0, piece, last))
        lines = ["naïve", "100%", "", "last\\xff"]
        assert capsys.readouterr().out == "".join(f"[procs 4] {line}\n" for line in lines)
