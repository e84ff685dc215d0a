"""Run an actor with `async def` endpoints on an event loop of its own."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from types import CoroutineType
from typing import Any

from monarch._core.actors.cell import Cell
from monarch._core.actors.context import current_message
from monarch._core.actors.definition import MARK
from monarch._core.actors.delivery import Delivery
from monarch._core.actors.loop import ActorLoop
from monarch._core.futures.future import Future, Signal
from monarch._core.runtime import hooks
from monarch._core.runtime.link import Link, Loss
from monarch._core.runtime.wire import EXTRAS
from monarch._core.supervision.failure import MeshFailure, UndeliverableMessage


class AsyncCell(Cell):
    """Each message is a task. The next starts when `running` is free.

    A concurrent message frees it on entering its method, and any other when it returns.
    """

    _loop: ActorLoop | None = None
    _serving = False

    def run(self) -> None:
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._cancelled: set[object] = set()
        with asyncio.Runner(loop_factory=self._make_loop) as runner:
            loop = runner.get_loop()
            asyncio.set_event_loop(loop)
            main = loop.create_task(self._main())
            while not main.done():
                try:
                    loop.run_until_complete(main)
                except (SystemExit, KeyboardInterrupt) as error:
                    self.fail_with(f"One of its tasks raised {type(error).__name__}", error)
            main.result()
            self.finish()

    def cancel(self, link: Link, token: int) -> Delivery | None:
        delivery = super().cancel(link, token)
        if delivery is not None:
            self.unanswered.discard(delivery)
            self._cancel_soon(delivery)
        return delivery

    def awaited_by(self, delivery: Delivery | None) -> list[Future[Any]]:
        futures = super().awaited_by(delivery)
        left: list[Any] = [] if delivery is None else [self._tasks.get(delivery)]
        while left:
            waiter = left.pop()
            if isinstance(waiter, asyncio.Task):
                left.append(getattr(waiter, "_fut_waiter", None))
            elif not isinstance(waiter, Signal):
                left += getattr(waiter, "_children", ())  # Those of `asyncio.gather`.
            elif (future := getattr(waiter, "future", None)) is not None:
                futures.append(future)
        return futures

    def interrupt(self) -> bool:
        self._cancel_soon(self.running)
        return True

    def _make_loop(self) -> ActorLoop:
        self._loop = ActorLoop(self._runtime.poller, self._pump)
        self.wake = self._loop.waiter.wake
        return self._loop

    async def _main(self) -> None:
        self._over = asyncio.Event()
        try:
            if (creation := self.creation()) is not None:
                if creation.flags & EXTRAS:
                    for gate in self.gates(creation):
                        await gate
                self.construct(creation)
        except BaseException as error:
            self.fail_with("Its __init__ raised", error)
        self._serving = True
        self._pump()
        await self._over.wait()
        for key in list(self._tasks):
            self._cancel(key)
        if self._tasks:
            await asyncio.wait(self._tasks.values())
        await self.begin_ending()
        try:
            await _completed(self.cleanup())
        except BaseException as error:
            self.cleanup_raised(error)

    def _pump(self) -> None:
        if not self._serving:
            return
        while self.notices and self.end is None:
            notice = self.notices.popleft()
            self._start(notice, self._notice(notice))
        if self.end is None and self.running is None and self.inbox:
            try:
                self.running = delivery = self.inbox.popleft()
            except IndexError:
                return  # It was cancelled just now.
            self.unanswered.add(delivery)
            self._start(delivery, self._handle(delivery))
        elif self.end is None and self.draining is not None and not self._tasks:
            self.end = Loss(self.draining, True)
        if self.end is not None and (self.running is None or not self.end.expected):
            self._serving = False
            self._over.set()

    def _start(self, key: object, work: Coroutine[Any, Any, None]) -> None:
        assert self._loop is not None
        self._tasks[key] = self._loop.create_task(work)

    def _done_with(self, key: object) -> None:
        del self._tasks[key]
        self._cancelled.discard(key)
        if self.running is key:
            self.running = None
        self._pump()

    async def _handle(self, delivery: Delivery) -> None:
        current_message.set((self, delivery.rank, delivery.route.extent))
        try:
            result = await self._call(delivery)
        except asyncio.CancelledError as error:
            if delivery not in self._cancelled:
                stray = RuntimeError(
                    "The endpoint was cancelled by something other than its caller."
                )
                stray.__cause__ = error
                self.raised(delivery, stray)
        except BaseException as error:
            self.raised(delivery, error)
        else:
            self.returned(delivery, result)
        finally:
            self._done_with(delivery)

    async def _call(self, delivery: Delivery) -> Any:
        if delivery.flags & EXTRAS:
            for gate in self.gates(delivery):
                await gate
        method, args, kwargs = self.prepare(delivery)
        options = getattr(method, MARK, None)
        if self.order.interleave or (options is not None and options.concurrent):
            self.running = None
            self._pump()
        if hooks.interceptors:
            with self.intercepted(delivery):
                return await _completed(method(*args, **kwargs))
        result = method(*args, **kwargs)
        return await result if type(result) is CoroutineType else result

    async def _notice(self, notice: MeshFailure | UndeliverableMessage) -> None:
        try:
            if not await _completed(self.handler_of(notice)(notice)):
                self.unhandled(notice)
        except BaseException as error:
            self.unhandled(notice, error)
        finally:
            self._done_with(notice)

    def _cancel_soon(self, key: object) -> None:
        try:
            if self._loop is not None:
                self._loop.call_soon_threadsafe(self._cancel, key)
        except RuntimeError:
            pass  # The loop has closed.

    def _cancel(self, key: object) -> None:
        task = self._tasks.get(key)
        if task is not None:
            self._cancelled.add(key)
            # After its first step, so that the task enters the `try` that tidies up.
            task.get_loop().call_soon(task.cancel)


async def _completed(result: Any) -> Any:
    return await result if type(result) is CoroutineType else result
