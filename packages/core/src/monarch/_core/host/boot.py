"""The first code of an agent's process.

It forks the first template before the agent's own modules load, which saves starting a
second interpreter and lets both import at once.

Threading: the process has one thread here.
"""

from __future__ import annotations

import os
import socket
import sys

from . import system, template
from .launch import FIRST_FD


def run_agent() -> None:
    role, host, client_pid = sys.argv[2], sys.argv[3], int(sys.argv[4])
    given = range(FIRST_FD, FIRST_FD + (2 if role == "worker" else 1))
    # Pipes that the client let us inherit would otherwise stay open as long as we live.
    system.close_descriptors_from(given.stop)
    for fd in given:
        os.set_inheritable(fd, False)
    system.become_subreaper()
    ours, theirs = template.channel()
    agent_pid = os.getpid()
    try:
        pid = os.fork()
    except OSError:
        pid = None  # The first spawn tries again, and has a caller to report to.
    if pid == 0:
        ours.close()
        os.closerange(given.start, given.stop)
        template.serve(theirs, agent_pid, with_torch=False)
    theirs.close()

    from .agent import Agent

    system.set_process_name("monarch-agent")
    code = 1
    try:
        agent = Agent(client_pid, None if pid is None else (pid, ours))
        control = socket.socket(fileno=FIRST_FD)
        if role == "worker":
            agent.serve_clients(control, socket.socket(fileno=FIRST_FD + 1))
        else:
            agent.serve_own_client(host, control)
        agent.run()
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        system.end_descendants()
        os._exit(code)
