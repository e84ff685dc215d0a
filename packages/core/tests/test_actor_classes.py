"""Which classes can be actors, and what is said about those that cannot."""

import abc
import asyncio
import dataclasses
import functools
import importlib
import threading
from typing import Generic, TypeVar

import pytest

import monarch
from monarch.actor import (
    Actor,
    ActorError,
    concurrent_endpoint,
    endpoint,
    get_or_spawn_controller,
    local_proc_mesh,
    this_host,
    this_proc,
)

T = TypeVar("T")


class Mixed(Actor):
    @endpoint
    def plain(self):
        return "sync"

    @endpoint
    async def other(self):
        return "async"


def test_mixed_endpoints_need_a_classic_mesh_a_controller_or_the_setting():
    with pytest.raises(ValueError, match="mixes both async and sync"):
        this_proc().spawn("mixed", Mixed)
    with monarch.configured(interleave_async_endpoints=True):
        configured = this_proc().spawn("mixed", Mixed)
    classic = local_proc_mesh(gpus=1).spawn("mixed", Mixed)
    for actor in (configured, classic, get_or_spawn_controller("mixed", Mixed).get()):
        assert (actor.other.call_one().get(), actor.plain.call_one().get()) == ("async", "sync")


def test_a_plain_decorator_leaves_an_endpoint_async():
    def logged(method):
        return functools.wraps(method)(lambda *args: method(*args))

    class Decorated(Actor):
        @endpoint
        @logged
        async def wrapped(self):
            return id(asyncio.get_running_loop())

        @endpoint
        async def bare(self):
            return id(asyncio.get_running_loop())

    actor = this_proc().spawn("decorated", Decorated)
    assert actor.wrapped.call_one().get() == actor.bare.call_one().get()


def test_stacking_endpoint_decorators():
    class Gate(Actor):
        def __init__(self):
            self.opened = asyncio.Event()

        @endpoint
        @concurrent_endpoint
        async def wait(self):
            return await self.opened.wait()

        @endpoint
        async def open(self):
            self.opened.set()

    gate = this_proc().spawn("gate", Gate)
    waiting = gate.wait.call_one()
    gate.open.broadcast()
    assert waiting.get()
    with pytest.raises(ValueError, match="use only one"):
        concurrent_endpoint(Gate.open)
    with pytest.raises(ValueError, match="async def"):
        concurrent_endpoint(lambda self: None)


@pytest.mark.parametrize("endpoint_outside", [True, False])
def test_static_and_class_methods_can_be_endpoints(endpoint_outside):
    def mark(kind, function):
        return endpoint(kind(function)) if endpoint_outside else kind(endpoint(function))

    class Methods(Actor):
        double = mark(staticmethod, lambda x: 2 * x)
        named = mark(classmethod, lambda cls, x: (cls.__name__, x))

    actor = this_proc().spawn("methods", Methods)
    assert (actor.double.call_one(2).get(), actor.named.call_one(2).get()) == (4, ("Methods", 2))
    with pytest.raises(TypeError, match=r"double\(x\) cannot take"):
        actor.double.call_one()


def test_an_actor_can_be_generic_abstract_and_a_dataclass():
    class Base(Actor, abc.ABC, Generic[T]):
        @endpoint
        @abc.abstractmethod
        def read(self): ...

    @dataclasses.dataclass
    class Holder(Base[T]):
        value: T

        @endpoint
        def read(self):
            return self.value

    assert this_proc().spawn("holder", Holder[int], value=3).read.call_one().get() == 3


def test_what_cannot_be_pickled_in_a_spawn_is_named():
    class Locked(Actor):
        def __init__(self, *args): ...

    with pytest.raises(TypeError, match=r"args\[1\] \(a _thread.lock\)"):
        this_proc().spawn("locked", Locked, 0, threading.Lock())
    Locked.guard = threading.Lock()
    with pytest.raises(TypeError, match=r"Locked\.guard \(a _thread.lock\)"):
        this_proc().spawn("locked", Locked)


def test_a_module_that_a_proc_cannot_import_is_explained(tmp_path, monkeypatch):
    class Taker(Actor):
        @endpoint
        def take(self, thing): ...

    actor = this_host().spawn_procs().spawn("taker", Taker)
    (tmp_path / "added_after_the_spawn.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    thing = importlib.import_module("added_after_the_spawn").Thing()
    with pytest.raises(ActorError, match="(?s)added_after_the_spawn.*register_pickle_by_value"):
        actor.take.call_one(thing).get()
