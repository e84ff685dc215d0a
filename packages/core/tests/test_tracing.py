"""Timelines as Chrome trace events, and spans as the OpenTelemetry SDK sees them."""

import asyncio
import json
import os
from collections import Counter

import pytest

import monarch
from monarch._core.tracing.recording import Record, Sent
from monarch._core.tracing.timeline import trace_events
from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    endpoint,
    extension,
    span,
    this_host,
    traced,
)


def arrows(events):
    """Check the format; return the names of the slices at both ends of each arrow."""
    slices = [event for event in events if event["ph"] == "X"]
    for a in slices:
        assert a["dur"] > 0 and a["ts"] >= 0
        for b in slices:
            if (a["pid"], a["tid"]) == (b["pid"], b["tid"]):
                ends = [round((e["ts"] + e["dur"]) * 1000) for e in (a, b)]
                assert not round(a["ts"] * 1000) < round(b["ts"] * 1000) < ends[0] < ends[1]
    at = {(e["pid"], e["tid"], e["ts"]): e["name"] for e in slices}
    tails, heads = ([e for e in events if e["ph"] == phase] for phase in "sf")
    assert len({e["id"] for e in tails}) == len(tails)
    found = Counter()
    for tail, head in zip(tails, heads, strict=True):
        assert tail["id"] == head["id"] and tail["ts"] <= head["ts"]
        found[tuple(at[e["pid"], e["tid"], e["ts"]] for e in (tail, head))] += 1
    return found


def read(path):
    return json.loads(path.read_text())["traceEvents"]


class Node(Actor):
    @endpoint
    async def leaf(self):
        with span("inner work"):
            return len(extension.interceptors)

    @endpoint
    async def relay(self, other):
        await other.leaf.call()

    @endpoint
    async def fail(self):
        raise KeyError

    @endpoint
    async def die(self):
        os._exit(1)

    @concurrent_endpoint
    async def wait(self, entered):
        entered.send(None)
        await asyncio.Event().wait()


@pytest.fixture(scope="module")
def nodes():
    return this_host().spawn_procs({"gpus": 2}, name="pair").spawn("node", Node)


def test_every_call_has_an_arrow_and_tracing_ends_with_the_block(nodes, tmp_path, patience):
    hooks = len(extension.annotators), nodes.leaf.call().get(patience).values()
    port, entered = Channel.open()
    with monarch.trace(tmp_path / "run.json", timeout=patience):
        nodes.slice(gpus=0).relay.call_one(nodes.slice(gpus=1)).get(patience)
        nodes.leaf.call().get(patience)
        with pytest.raises(ActorError):
            nodes.slice(gpus=0).fail.call_one().get(patience)
        nodes.slice(gpus=1).wait.broadcast(port)
        entered.recv().get(patience)
    events = read(tmp_path / "run.json")
    counts = {"relay": 1, "leaf": 3, "fail": 1, "wait": 1}
    assert arrows(events) == {(f"send node.{m}", f"node.{m}"): n for m, n in counts.items()}
    details = {event["name"]: event.get("args") for event in events}
    assert details["node.fail"]["error"] == "KeyError"
    assert details["node.wait"]["unfinished"]
    assert sum(event["name"] == "inner work" for event in events) == 3
    names = [e["args"]["name"].split(" (")[0] for e in events if e["name"] == "process_name"]
    assert names == ["controller", "pair rank 0", "pair rank 1"]
    assert (len(extension.annotators), nodes.leaf.call().get(patience).values()) == hooks


def test_procs_that_come_and_go_inside_a_block_that_raises(tmp_path, patience):
    with pytest.raises(SupervisionError), monarch.trace(tmp_path / "run.json", timeout=patience):
        stopped, crashing = (this_host().spawn_procs() for _ in range(2))
        stopped.spawn("stopped", Node).leaf.call().get(patience)
        stopped.stop().get(patience)
        doomed = extension.spawn_service(crashing, "doomed", Node)
        doomed.leaf.call().get(patience)
        doomed.die.call().get(patience)
    handled = {head for _, head in arrows(read(tmp_path / "run.json"))}
    assert handled == {"stopped.leaf", "doomed.leaf"}


def test_mistakes_are_refused_before_the_block(tmp_path, patience):
    with pytest.raises(FileNotFoundError), monarch.trace(tmp_path / "no/run.json"):
        pytest.fail("the block ran")
    with (
        monarch.trace(tmp_path / "a.json", timeout=patience),
        pytest.raises(RuntimeError, match="already running"),
    ):
        monarch.trace(tmp_path / "b.json").__enter__()


def test_overlapping_calls_and_skewed_clocks():
    here, there = ("a", 1), ("b", 1)
    records = [
        Record(there, "t", "endpoint", "x", 9_000, 12_000, None, Sent(here, "t", 1_000, 0)),
        Record(there, "t", "endpoint", "y", 10_000, 15_000, None, Sent(here, "t", 9_000, 1)),
    ]
    events = trace_events(records, {}, {"b": 7_000})
    assert arrows(events) == {("send x", "x"): 1, ("send y", "y"): 1}
    assert next(event["ts"] for event in events if event["name"] == "x") == 1


async def test_traced_keeps_the_function():
    @traced
    def double(x):
        return 2 * x

    @traced(name="other")
    async def triple(x):
        return 3 * x

    assert (double(1), await triple(1), double.__name__) == (2, 3, "double")


def test_spans_and_meters_through_the_sdk(run_script):
    pytest.importorskip("opentelemetry.sdk")
    run_script("""
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from monarch.actor import *
        from monarch.actor import extension

        def record():
            exporter, provider = InMemorySpanExporter(), TracerProvider()
            provider.add_span_processor(SimpleSpanProcessor(exporter))
            trace.set_tracer_provider(provider)
            return exporter

        def rows(exporter):
            return {
                s.name: (s.context.trace_id, s.context.span_id, s.parent and s.parent.span_id)
                for s in exporter.get_finished_spans()
            }

        class Far(Actor):
            def __init__(self):
                self.exporter = record()

            @endpoint
            @traced(name="inner")
            async def work(self):
                pass

            @endpoint
            async def spans(self):
                return rows(self.exporter)

        class Relay(Actor):
            @endpoint
            def forward(self, far):
                far.work.call_one().get()

        far = this_host().spawn_procs().spawn("far", Far)
        relay = this_host().spawn_procs().spawn("relay", Relay)
        with span("off"):
            assert not extension.annotators
        exporter = record()
        with span("outer"):
            relay.forward.call_one(far).get()
        spans = rows(exporter) | far.spans.call_one().get()
        assert set(spans) == {"outer", "far.work", "inner"}, spans
        assert len({trace_id for trace_id, _, _ in spans.values()}) == 1
        assert spans["inner"][2] == spans["far.work"][1]
        assert spans["far.work"][2] == spans["outer"][1]

        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        get_meter().create_counter("steps").add(3)
        [metric] = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        assert (metric.name, metric.data.data_points[0].value) == ("steps", 3)
    """)


def test_without_opentelemetry(run_script):
    run_script("""
        import sys
        sys.modules["opentelemetry"] = None
        from monarch.actor import get_meter, span

        with span("nothing"):
            get_meter().create_histogram("h", unit="s").record(1, {"a": "b"})
            get_meter().create_up_down_counter("c").add(-1)
    """)
