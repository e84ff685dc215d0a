"""How a script ends: by itself, by Ctrl-C, or by a failure that it did not see."""

import os
import select
import signal
import subprocess
import sys
import textwrap

import psutil

PRELUDE = """
import os, sys, threading, time
import monarch.actor
from monarch.actor import Actor, Channel, SupervisionError, endpoint, this_host

class Worker(Actor):
    @endpoint
    def run(self, function):
        return function()

    def __cleanup__(self, error):
        print("cleaned up", end="")

actor = this_host().spawn_procs().spawn("worker", Worker)
pid = actor.run.call_one(os.getpid).get()
"""


def script(text):
    return PRELUDE + textwrap.dedent(text)


def test_calls_in_flight_do_not_spoil_the_exit(run_script):
    done = run_script(
        script("""
        port, entered = Channel.open()
        stuck = actor.run.call_one(lambda: (port.send(1), time.sleep(999)))
        queued = actor.run.call_one(os.getpid)
        entered.recv().get()
        """)
    )
    assert done.stderr == ""


def test_an_error_that_is_held_unread_is_logged_at_the_exit(run_script):
    done = run_script(
        script("""
        kept = actor.run.call_one(lambda: int("not a number"))
        threading.Thread(target=lambda future: time.sleep(999), args=[kept], daemon=True).start()
        actor.run.call_one(os.getpid).get()
        """)
    )
    assert done.stderr.count("never read") == 1
    assert "not a number" in done.stderr


def test_shutdown_runs_cleanup_and_flushes_output(run_script):
    done = run_script(
        script("""
        actor.run.broadcast(lambda: print("sent last"))
        monarch.actor.shutdown_context().get()
        monarch.actor.shutdown_context().get()
        """)
    )
    assert (done.stdout, done.stderr) == ("sent last\ncleaned up", "")


def test_an_unseen_failure_wakes_a_sleeping_script(run_script):
    done = run_script(
        script("""
        actor.run.broadcast(lambda: os._exit(7))
        time.sleep(999)
        """),
        check=False,
    )
    assert done.returncode != 0
    assert done.stderr.count("Unhandled monarch error") == 1
    assert "code 7" in done.stderr and "KeyboardInterrupt" in done.stderr


def test_an_unseen_failure_just_before_the_end_fails_the_script(run_script):
    done = run_script(
        "import atexit; atexit.register(print, 'later hooks still run')"
        + script("""
        from monarch._core.supervision import faults
        faults.GRACE = 999
        monarch.actor.wait([actor.run.call_one(lambda: os._exit(7))])
        """),
        check=False,
    )
    assert (done.returncode, done.stdout) == (1, "later hooks still run\n")
    assert done.stderr.count("Unhandled monarch error") == 1


def test_an_unseen_failure_fails_a_script_whose_threads_outlive_it(run_script):
    done = run_script(
        script("""
        from monarch._core.supervision import faults
        faults.GRACE = 0

        def after_the_script():
            threading.main_thread().join()
            actor.run.broadcast(lambda: os._exit(7))
            faults._too_late.wait()

        threading.Thread(target=after_the_script).start()
        """),
        check=False,
    )
    assert done.returncode == 1
    assert done.stderr.count("Unhandled monarch error") == 1


def test_a_failure_that_was_caught_does_not_interrupt(run_script):
    done = run_script(
        script("""
        from monarch._core.supervision import faults
        faults.GRACE = 999  # So that only the exit can report it.
        try:
            actor.run.call_one(lambda: os._exit(7)).get()
        except SupervisionError:
            print("caught")
        """)
    )
    assert (done.stdout, done.stderr) == ("caught\n", "")


def test_ctrl_c_gives_one_traceback_and_leaves_nothing(tmp_path, patience):
    path = tmp_path / "waits.py"
    path.write_text(
        script("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        port, entered = Channel.open()
        stuck = actor.run.call_one(lambda: (port.send(1), time.sleep(999)))
        threading.Thread(target=stuck.exception).start()
        entered.recv().get()
        print(pid, flush=True)
        stuck.get()
        """)
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, path], **pipes) as program:
        try:
            program.stdout.readline()
            descendants = psutil.Process(program.pid).children(recursive=True)
            program.send_signal(signal.SIGINT)
            _, stderr = program.communicate(timeout=patience)
        finally:
            program.kill()
    assert stderr.count("Traceback") == 1 and stderr.endswith("KeyboardInterrupt\n")
    assert all(_ended(process, patience) for process in descendants)


def _ended(process, patience):
    try:
        handle = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return True
    try:
        return bool(select.select([handle], [], [], patience)[0])
    finally:
        os.close(handle)
