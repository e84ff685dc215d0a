"""Run an actor with `def` endpoints on a thread that has no event loop."""

from __future__ import annotations

import asyncio
from types import CoroutineType
from typing import Any

from monarch._core.actors.cell import Cell
from monarch._core.actors.context import current_message
from monarch._core.actors.delivery import Delivery
from monarch._core.runtime import hooks
from monarch._core.runtime.link import Loss
from monarch._core.runtime.wire import EXTRAS
from monarch.transport import Waiter


class SyncCell(Cell):
    """Its thread reads the process's sockets while it waits, if no other thread does."""

    def run(self) -> None:
        poller = self._runtime.poller
        waiter = Waiter(poller)
        self.wake = waiter.wake
        self._construct()
        inbox, notices = self.inbox, self.notices
        while True:
            waiter.woken = False
            if self.end is not None:
                break
            if notices:
                self._notice()
            elif inbox:
                self._handle()
            elif self.draining is not None:
                self.end = Loss(self.draining, True)
            else:
                poller.wait(waiter, None, False)
        self.begin_ending()._block(None)
        try:
            _complete(self.cleanup())
        except BaseException as error:
            self.cleanup_raised(error)

    def _construct(self) -> None:
        try:
            if (creation := self.creation()) is not None:
                if creation.flags & EXTRAS:
                    for gate in self.gates(creation):
                        gate.get()
                self.construct(creation)
        except BaseException as error:
            self.fail_with("Its __init__ raised", error)

    def _handle(self) -> None:
        try:
            self.running = delivery = self.inbox.popleft()
        except IndexError:
            return  # It was cancelled just now.
        self.unanswered.add(delivery)
        current_message.set((self, delivery.rank, delivery.route.extent))
        try:
            result = self._call(delivery)
        except BaseException as error:
            self.raised(delivery, error)
        else:
            self.returned(delivery, result)
        self.running = None

    def _call(self, delivery: Delivery) -> Any:
        # The arguments die with this frame, so their shared memory is free before the reply.
        if delivery.flags & EXTRAS:
            for gate in self.gates(delivery):
                gate.get()
        method, args, kwargs = self.prepare(delivery)
        if hooks.interceptors:
            with self.intercepted(delivery):
                return _complete(method(*args, **kwargs))
        result = method(*args, **kwargs)
        return asyncio.run(result) if type(result) is CoroutineType else result

    def _notice(self) -> None:
        notice = self.notices.popleft()
        try:
            if not _complete(self.handler_of(notice)(notice)):
                self.unhandled(notice)
        except BaseException as error:
            self.unhandled(notice, error)


def _complete(result: Any) -> Any:
    return asyncio.run(result) if type(result) is CoroutineType else result
