"""The debugger driven from the controller's own stdin."""

PROGRAM = """
    import sys
    import monarch
    from monarch.actor import *
    from monarch.actor import debug_client, debug_controller

    class Worker(Actor):
        @endpoint
        def work(self):
            rank = current_rank().rank
            breakpoint()
            return rank

        @endpoint
        def fail(self):
            divisor = 0
            return 1 / divisor

        @endpoint
        def imported(self):
            return "pdb" in sys.modules

    def wait_for(debugger, count):
        while len(debugger.list.call_one().get()) < count:
            debugger.wait_pending_session.call_one().get()
"""


def test_the_2025_client(run_script):
    done = run_script(
        PROGRAM
        + """
    workers = proc_mesh(gpus=2).get().spawn("workers", Worker).get()
    assert not any(workers.imported.call().get().values())
    result = workers.work.call()
    client = debug_client()
    wait_for(client, 2)
    rank, coords, _, actor, function, _ = client.list.call_one().get()[1]
    assert (rank, coords["gpus"], actor, function) == (1, 1, "workers", "__main__.work")
    client.enter.call_one().get()
    print("result", result.get().values())
    """,
        stdin="attach 1\nrank = 10\ndetach\ncast ranks(0) rank = 20\ncontinue\n",
    )
    assert "result [20, 10]" in done.stdout
    assert "debug --pid" in done.stderr


def test_post_mortem_on_any_error(run_script):
    done = run_script(
        PROGRAM
        + """
    monarch.configure(post_mortem_on_error=True)
    result = this_host().spawn_procs().spawn("workers", Worker).fail.call_one()
    debugger = debug_controller()
    debugger.wait_pending_session.call_one().get()
    debugger.enter.call_one().get()
    print(type(result.exception()).__name__)
    """,
        stdin="attach workers 0\np divisor - 41\nc\nquit\n",
    )
    assert "ZeroDivisionError: division by zero" in done.stdout
    assert "(Pdb) -41" in done.stdout
    assert done.stdout.endswith("ActorError\n")


def test_an_actor_in_the_controller_and_an_exit_while_paused(run_script):
    done = run_script(
        PROGRAM
        + """
    debugger = debug_controller()
    this_proc().spawn("near", Worker).work.call_one()
    this_host().spawn_procs().spawn("far", Worker).work.call_one()
    wait_for(debugger, 2)
    print([session.actor_name for session in debugger.list.call_one(False).get()])
    """
    )
    assert "['far', 'near']" in done.stdout
    assert "Traceback" not in done.stderr


def test_breakpoints_can_be_switched_off(run_script):
    program = PROGRAM + "\n    this_host().spawn_procs().spawn('w', Worker).work.call_one().get()"
    assert run_script(program, env={"PYTHONBREAKPOINT": "0"}).stderr == ""


def test_stacks_show_waiting_tasks_and_leave_system_calls_alone(run_script, tmp_path):
    done = run_script(
        f"""
    import ctypes, os
    from monarch.actor import Actor, Channel, endpoint, this_host
    from monarch.debugger import stacks

    class Reader(Actor):
        @endpoint
        def read(self, fifo):
            descriptor, byte = os.open(fifo, os.O_RDWR), ctypes.create_string_buffer(1)
            return read_in_c(ctypes.CDLL(None).read, descriptor, byte)

    def read_in_c(read, descriptor, byte):
        return read(descriptor, byte, 1)

    class Waiter(Actor):
        @endpoint
        async def wait_for_word(self, port):
            mine, release = Channel.open()
            port.send(mine)
            await release.recv()

    def functions():
        threads = [thread for group in stacks() for thread in group.threads]
        return {{frame.function for thread in threads for frame in thread}}

    fifo = {str(tmp_path / "fifo")!r}
    os.mkfifo(fifo)
    reading = this_host().spawn_procs().spawn("reader", Reader).read.call_one(fifo)
    port, ports = Channel.open()
    waiting = this_host().spawn_procs().spawn("waiter", Waiter).wait_for_word.call_one(port)
    while not functions() >= {{"read_in_c", "wait_for_word"}}:
        pass
    assert "read_in_c" in functions()
    with open(fifo, "w") as file:
        file.write("x")
    ports.recv().get().send(None)
    waiting.get()
    print(reading.get())
    """
    )
    assert done.stdout == "1\n"
