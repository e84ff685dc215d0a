"""Connect processes to each other, and tell each of the deaths of those it knows.

Within a host a connection is a socket pair. Between hosts the request first travels over the
agents' link, which keeps it in order with spawns and restarts; then one agent dials the other.
A client's agent always dials, so a client never listens on the network.

Threading: the agent's loop.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from . import system
from .member import Address, Life, Member
from .procs import uid_of

if TYPE_CHECKING:
    from .session import Session


class _End:
    """This host's end of a connection that is being made to another host."""

    def __init__(self, member: Member, peer: Address, request: int | None, prefix: str) -> None:
        self.prefix = prefix
        self.member = member
        self.peer = peer
        self.request = request
        """None at the end that did not ask."""
        self.peer_incarnation: int | None = None
        self.socket: socket.socket | None = None
        self.same_machine = False


class Broker:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._watchers: dict[Life, set[Member]] = {}
        self._held: dict[str, list[Callable[[], None]]] = {}
        self._ends: dict[str, _End] = {}
        session.member_handlers.update(connect=self._connect)
        session.host_handlers.update(
            open=self._open,
            opened=self._opened,
            unopened=lambda sender, *args: self.abandon(*args),
            watch=self._watch_for_owner,
            died=lambda sender, *args: self._tell_watchers(*args),
        )

    def watch(self, member: Member, life: Life) -> None:
        if life != member.life:
            self._watchers.setdefault(life, set()).add(member)
            member.watching.add(life)

    def member_died(self, member: Member) -> None:
        assert member.death is not None
        for life in member.watching:
            self._watchers[life].discard(member)
            if not self._watchers[life]:
                del self._watchers[life]
        member.watching.clear()
        for host in member.known_on | {self.session.host}:
            self.session.send(host, ("died", member.life, *member.death), if_linked=True)
        for token in [token for token, end in self._ends.items() if end.member is member]:
            self.fail(token, *member.death)
        self.session.casts.member_died(member)

    def host_lost(self, host: str, cause: str, expected: bool) -> None:
        for life in [life for life in self._watchers if life[0][0] == host]:
            self._tell_watchers(life, cause, expected)
        for token in [token for token, end in self._ends.items() if end.peer[0] == host]:
            self.abandon(token, cause, expected)

    def mesh_known(self, uid: str) -> None:
        for resume in self._held.pop(uid, ()):
            resume()

    def close(self) -> None:
        self._held.clear()
        for token in list(self._ends):
            self.abandon(token, "", True)

    def arrived(self, token: str, sock: socket.socket, same_machine: bool) -> None:
        """Take the socket of a connection between hosts, whichever side dialled it."""
        end = self._ends.get(token)
        if end is None or end.socket is not None:
            sock.close()
            return
        end.socket, end.same_machine = sock, same_machine
        self._hand_over_if_ready(token)

    def fail(self, token: str, cause: str, expected: bool = False) -> None:
        """Give up a connection between hosts, at both ends."""
        if end := self._ends.get(token):
            self.abandon(token, cause, expected)
            self.session.send(end.peer[0], ("unopened", token, cause, expected), if_linked=True)

    def abandon(self, token: str, cause: str, expected: bool) -> None:
        if end := self._ends.pop(token, None):
            if end.socket is not None:
                end.socket.close()
            if end.request is not None:
                end.member.send((end.prefix + "refused", end.request, cause, expected))

    def _tell_watchers(self, life: Life, cause: str, expected: bool) -> None:
        for member in self._watchers.pop(life, ()):
            member.watching.discard(life)
            member.send(("died", *life, cause, expected))
        for token, end in list(self._ends.items()):
            if (end.peer, end.peer_incarnation) == life:
                self.abandon(token, cause, expected)
        self.session.procs.owner_gone(life.__eq__, "its owner has ended")

    def _watch_for_owner(self, sender: str, owner: Life, life: Life) -> None:
        member = self.session.members.get(owner[0][1])
        if member is not None and member.life == owner and member.death is None:
            self.watch(member, life)

    def find(
        self,
        address: Address,
        found: Callable[[Member], None],
        refuse: Callable[[str, bool], None],
        may_wait: bool = True,
    ) -> None:
        """Call `found` with a living process of this host, or else `refuse`."""
        session, uid = self.session, uid_of(address)
        target = session.members.get(address[1])
        if target is not None:
            if target.death is None:
                found(target)
            else:
                refuse(*target.death)
        elif uid in session.procs.stopped:
            reason = session.procs.stopped[uid]
            refuse(f"The process on host {session.host_label} was stopped: {reason}.", True)
        elif may_wait and uid and uid not in session.procs.meshes:
            # A reference to a mesh can outrun the order that spawns it.
            if uid not in self._held:
                patience = session.setting("host_spawn_ready_timeout", 30)
                session.poller.call_later(patience, partial(self.mesh_known, uid))
            self._held.setdefault(uid, []).append(partial(self.find, address, found, refuse, False))
        else:
            refuse(f"Host {session.host_label} has no process named {address[1]!r}.", False)

    def _connect(self, member: Member, request: int, address: Address, prefix: str = "") -> None:
        """`prefix` renames the resulting messages, for sockets that the runtime is not to see."""

        def refuse(cause: str, expected: bool) -> None:
            member.send((prefix + "refused", request, cause, expected))

        if address[0] == self.session.host:
            self.find(address, partial(self._pair, member, request, prefix), refuse)
        else:
            token = os.urandom(16).hex()
            self._ends[token] = _End(member, address, request, prefix)
            member.known_on.add(address[0])
            self.session.send(address[0], ("open", token, address, member.life, prefix))

    def _pair(self, member: Member, request: int, prefix: str, target: Member) -> None:
        if member.death is not None:
            return
        try:
            near, far = socket.socketpair()
            with near, far:
                target.send((prefix + "incoming", *member.life, True), far.fileno())
                connected = (prefix + "connected", request, target.incarnation, True)
                member.send(connected, near.fileno())
        except OSError as error:
            member.send((prefix + "refused", request, self._cannot_connect(error), False))
        else:
            self.watch(member, target.life)
            self.watch(target, member.life)

    def _open(self, sender: str, token: str, address: Address, caller: Life, prefix: str) -> None:
        def accept(target: Member) -> None:
            if not self.session.links.knows(sender):
                return  # It was lost while its request was held.
            end = self._ends[token] = _End(target, caller[0], None, prefix)
            end.peer_incarnation = caller[1]
            target.known_on.add(sender)
            self.watch(target, caller)
            self.session.send(sender, ("opened", token, target.incarnation))
            self._await_socket(sender, token, self.session.is_home)

        def refuse(cause: str, expected: bool) -> None:
            self.session.send(sender, ("unopened", token, cause, expected))

        self.find(address, accept, refuse)

    def _opened(self, sender: str, token: str, incarnation: int) -> None:
        end = self._ends.get(token)
        if end is None:
            self.session.send(sender, ("unopened", token, "The caller has ended.", True))
            return
        end.peer_incarnation = incarnation
        self.watch(end.member, (end.peer, incarnation))
        self._await_socket(sender, token, sender != self.session.home)
        self._hand_over_if_ready(token)

    def _await_socket(self, host: str, token: str, we_dial: bool) -> None:
        session = self.session
        if we_dial:
            session.links.dial_data(host, token)
        else:
            cause = f"A connection to host {session.host_label} was dialled but never arrived."
            patience = 4 * session.setting("host_timeout", 10)
            session.poller.call_later(patience, partial(self.fail, token, cause))

    def _hand_over_if_ready(self, token: str) -> None:
        end = self._ends.get(token)
        if end is None or end.socket is None or end.peer_incarnation is None:
            return
        kind, who = ("incoming", end.peer) if end.request is None else ("connected", end.request)
        message = (end.prefix + kind, who, end.peer_incarnation, end.same_machine)
        try:
            end.member.send(message, end.socket.fileno())
        except OSError as error:
            self.fail(token, self._cannot_connect(error))
        else:
            del self._ends[token]
            end.socket.close()

    def _cannot_connect(self, error: OSError) -> str:
        return f"Host {self.session.host_label} could not connect: {system.explain(error)}."
