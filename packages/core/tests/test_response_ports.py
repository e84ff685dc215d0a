"""A response port that is handed on is answered, or its call fails."""

import os
import queue

import pytest

import monarch.actor
from monarch.actor import Actor, ActorError, context, current_rank, endpoint, send, this_host


class Relay(Actor):
    @endpoint(explicit_response_port=True)
    def ask(self, port, plan):
        plan(self, port)

    @endpoint
    def take(self, port, plan):
        plan(self, port)

    @endpoint
    def run(self, function):
        return function(self)


class AsyncRelay(Actor):
    @endpoint
    async def take(self, port, plan):
        plan(self, port)


def keep(actor, port):
    actor.port = port


def drop(actor, port):
    pass


def answer(actor, port):
    port.send("answer")


def hand_to(mesh, plan):
    return lambda actor, port: mesh.take.broadcast(port, plan)


def answer_later(actor):
    actor.port.send("answer")


def idle(actor):
    pass


@pytest.fixture(scope="module")
def procs():
    return this_host().spawn_procs({"n": 3})


@pytest.fixture
def front(procs):
    return procs.slice(n=0).spawn("front", Relay)


@pytest.mark.parametrize("cls", [Relay, AsyncRelay])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_holder_answers_or_drops_it(procs, front, cls, rank):
    holder = procs.slice(n=rank).spawn("holder", cls)
    assert front.ask.call_one(hand_to(holder, answer)).get() == "answer"
    with pytest.raises(ActorError, match="handed it to holder, which dropped it"):
        front.ask.call_one(hand_to(holder, drop)).get()


def test_it_is_followed_through_several_hands(procs, front):
    middle, last = procs.slice(n=1).spawn("middle", Relay), procs.slice(n=2).spawn("last", Relay)
    assert front.ask.call_one(hand_to(middle, hand_to(last, answer))).get() == "answer"
    with pytest.raises(ActorError, match="to middle, which handed it to last, which dropped it"):
        front.ask.call_one(hand_to(middle, hand_to(last, drop))).get()


def test_one_copy_keeps_the_call_open(procs, front):
    holders = procs.spawn("holders", Relay)

    def only_the_last_keeps_it(actor, port):
        if current_rank().rank == 2:
            actor.port = port

    asked = front.ask.call_one(hand_to(holders, only_the_last_keeps_it))
    # A later call that fails this way shows that the drops have been heard.
    assert front.ask.call_one(hand_to(holders, drop)).exception() is not None
    holders.slice(n=2).run.broadcast(answer_later)
    assert asked.get() == "answer"


def test_the_lender_may_still_answer(procs, front):
    holder = procs.slice(n=1).spawn("holder", Relay)

    def lend_and_keep(actor, port):
        actor.port = port
        holder.take.call_one(port, drop).get()

    asked = front.ask.call_one(lend_and_keep)
    front.run.broadcast(answer_later)
    assert asked.get() == "answer"


def test_it_can_take_the_reply_of_another_call(procs, front):
    other = procs.slice(n=1).spawn("other", Relay)
    asked = front.ask.call_one(lambda actor, port: send(other.run, (lambda _: 7,), {}, port))
    assert asked.get() == 7


def held_by(holder, front):
    asked = front.ask.call_one(hand_to(holder, keep))
    front.run.call_one(lambda _: holder.run.call_one(idle).get()).get()
    return asked


def test_the_holders_stop_fails_the_call(procs, front):
    holder = procs.slice(n=1).spawn("holder", Relay)
    asked = held_by(holder, front)
    holder.stop().get()
    with pytest.raises(ActorError, match="handed it to holder"):
        asked.get()


def test_the_holders_death_fails_the_call(front, monkeypatch):
    faults = queue.SimpleQueue()
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", faults.put)
    holder = this_host().spawn_procs().spawn("holder", Relay)
    asked = held_by(holder, front)
    holder.run.broadcast(lambda _: os._exit(3))
    assert faults.get().mesh is holder
    with pytest.raises(ActorError, match=r"handed it to holder, which has failed.*code 3"):
        asked.get()


def test_an_actor_that_passed_it_on_may_stop(procs, front):
    middle, last = procs.slice(n=1).spawn("middle", Relay), procs.slice(n=2).spawn("last", Relay)

    def pass_on_and_stop(actor, port):
        last.take.call_one(port, drop).get()
        context().actor_instance.stop()

    # The error follows the port to its last holder, so the stop did not end the call.
    with pytest.raises(ActorError, match="to middle, which handed it to last, which dropped it"):
        front.ask.call_one(hand_to(middle, pass_on_and_stop)).get()


def test_an_answer_just_before_a_stop_counts(front):
    holder = this_host().spawn_procs().spawn("holder", Relay)

    def answer_and_stop(actor, port):
        port.send("answer")
        context().actor_instance.stop()

    assert front.ask.call_one(hand_to(holder, answer_and_stop)).get() == "answer"


def test_a_chosen_holder_that_drops_it_is_named(procs, front):
    holders = procs.spawn("holders", Relay)
    with pytest.raises(ActorError, match="which dropped it"):
        front.ask.call_one(lambda actor, port: holders.take.choose(port, drop).get()).get()


def test_it_is_followed_as_the_response_port_of_another_call(procs, front):
    other = procs.slice(n=1).spawn("other", Relay)

    def wait_and_drop(actor, port):
        front.run.call_one(idle).get()

    with pytest.raises(ActorError, match="handed it to other, which dropped it"):
        front.ask.call_one(lambda actor, port: send(other.ask, (wait_and_drop,), {}, port)).get()
