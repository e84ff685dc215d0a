"""The `monarch_dbg>` prompt. It blocks the thread that runs it, and keeps no state in the hub."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from monarch.debugger._grammar import Command, ParseError, describe_ranks, parse
from monarch.debugger._hub import DebugSessionInfo, Screen, Sessions, State

_POLL = 0.5

HELP = """\
list, l                           show the paused ranks
attach, a [ACTOR] RANK            talk to one rank's pdb; `detach` leaves it paused
cast [ACTOR] ranks(SEL) COMMAND   run a pdb command on several ranks
continue, c                       clear all breakpoints and resume all ranks
quit, q                           leave; ranks stay paused
SEL is 3, or 1,4,6, or 0:8:2, or coordinates such as hosts=0,gpus=(2,5)
Ctrl-C stops waiting for a rank."""


def table(sessions: Iterable[DebugSessionInfo]) -> str:
    rows = [
        (
            s.actor_name,
            str(s.rank),
            ",".join(f"{dim}={index}" for dim, index in s.coords.items()),
            s.hostname,
            s.function,
            str(s.lineno),
        )
        for s in sessions
    ]
    if not rows:
        return "No rank is paused."
    rows.insert(0, ("ACTOR", "RANK", "COORDS", "HOST", "FUNCTION", "LINE"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, flush=True)


class Console:
    """`read` acts as `input`. A cast waits `patience` seconds at most, or until Ctrl-C if None."""

    def __init__(
        self,
        hub: Sessions,
        read: Callable[[str], str] | None = None,
        *,
        leave_on_continue: bool = False,
        patience: float | None = None,
    ) -> None:
        self._hub = hub
        self._read = read or input
        self._leave_on_continue = leave_on_continue
        self._patience = patience

    def run(self) -> None:
        _say("Monarch debugger. Enter `help` for the commands.")
        _say(table(self._hub.paused().values()))
        while True:
            try:
                text = self._read("monarch_dbg> ")
                if text.strip() and not self._obey(parse(text)):
                    return
            except ParseError as error:
                _say(f"Error parsing input: {error}")
            except KeyboardInterrupt:
                _say("")
            except EOFError:
                _say("")
                return

    def _obey(self, command: Command) -> bool:
        paused = self._hub.paused()
        chosen = {
            id: info
            for id, info in paused.items()
            if command.actor in (None, info.actor_name)
            and command.selection.matches(info.rank, info.coords)
        }
        actors = sorted({info.actor_name for info in chosen.values()})
        if command.verb == "quit":
            return False
        if command.verb == "help":
            _say(HELP)
        elif command.verb == "list":
            _say(table(paused.values()))
        elif command.verb == "continue":
            count = len(self._hub.send(list(paused), None))
            _say(f"Resumed {count} rank{'s' * (count != 1)}.")
            return not self._leave_on_continue
        elif not chosen:
            _say("No debug session matches. `list` shows the paused ranks.")
        elif command.verb == "cast":
            self._cast(chosen, command.line)
        elif len(actors) > 1:
            _say(f"That rank is paused in {' and '.join(actors)}. Enter: attach ACTOR RANK")
        else:
            self.attach(*next(iter(chosen.items())))
        return True

    def attach(self, id: str, info: DebugSessionInfo, *, to_end_of_call: bool = True) -> None:
        """Relay one rank's pdb until `detach`, or until it has nothing more to ask."""
        name = f"{info.actor_name} rank {info.rank}"
        _say(f"Attached to {name} on {info.hostname}, in {info.function}, line {info.lineno}.")
        wait_in: list[State] = ["busy", "running"] if to_end_of_call else ["busy"]
        try:
            while True:
                [screen] = self._hub.screens([id], wait_in, _POLL)
                if screen.state in wait_in:
                    continue
                if screen.state != "paused":
                    _say(screen.text, end="")
                    return
                output, newline, prompt = screen.text.rpartition("\n")
                _say(output, end=newline)
                line = self._read(prompt)
                if line.strip() == "detach":
                    return
                if not self._hub.send([id], line):
                    _say(f"{name} is no longer paused, so that was not run.")
        finally:
            _say(f"Detached from {name}.")

    def _cast(self, chosen: dict[str, DebugSessionInfo], line: str) -> None:
        # All get the line before any is awaited, since it may run a collective.
        ids = self._hub.send(list(chosen), line)
        try:
            screens = self._hub.screens(ids, ["busy"], self._patience or _POLL)
            while self._patience is None and any(s.state == "busy" for s in screens):
                screens = self._hub.screens(ids, ["busy"], _POLL)
        except KeyboardInterrupt:
            screens = self._hub.screens(ids, [], 0)
        groups: dict[tuple[str, str], list[int]] = {}
        for id, screen in zip(ids, screens, strict=True):
            groups.setdefault((chosen[id].actor_name, _output(screen)), []).append(chosen[id].rank)
        for (actor, text), ranks in groups.items():
            _say(f"[{actor} {describe_ranks(ranks)}]" + ("\n" if "\n" in text else " ") + text)


def _output(screen: Screen) -> str:
    if screen.state == "paused":
        return screen.text.rpartition("\n")[0] or "(no output)"
    if screen.state == "busy":
        return "(still running)"
    return screen.text.rstrip("\n") or "(resumed)"
