"""Traces, snapshots, pages, histories, IR and `monarch simulate`."""

import argparse
import json
import pickle
from html.parser import HTMLParser
from importlib.metadata import entry_points

import pytest
import torch
from pytest import approx
from torch.cuda import _memory_viz

import monarch
from monarch.simulator import HistoryError, IRGraph
from monarch.simulator.simulator import Simulator, SimulatorBackendMode


def program(mesh):
    """Every kind of step. fixtures/history_v1.pkl holds this, run on 2 x 2."""
    x = torch.ones(1000, 1000)
    with monarch.set_meta("fw"), monarch.set_meta("layer0"):
        y = x @ x
    alias, borrow = (side := monarch.Stream("side")).borrow(y)
    with borrow, side.activate():
        alias.reduce("gpu")
    y.view(2, -1).reduce("gpu", scatter=True)
    return y.slice_mesh(host=0).to_mesh(mesh.slice(host=1))


def events_of(path, phase):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


def processes_of(path):
    return [e["args"]["name"] for e in events_of(path, "M") if e["name"] == "process_name"]


def monarch_simulate(*argv):
    command = entry_points(group="monarch.commands")["simulate"].load()
    parser = argparse.ArgumentParser(description=command.HELP)
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, argv)))


def test_step_and_exit_write_numbered_files(simulate, tmp_path):
    simulator = simulate(2, 2, simulate_mode="Simulate", trace_path="out/a.b.json")
    program(simulator.mesh)
    seconds, megabytes = simulator._ctrl.step()
    simulator.mesh.exit()
    files = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert files == ["a.b_0.json", "a.b_1.json", "memory_view_0.pt", "memory_view_1.pt"]
    trace = tmp_path / "out" / "a.b_0.json"
    assert processes_of(trace) == ["Controller", *(f"Device {rank}" for rank in range(4))]
    tasks = events_of(trace, "X")
    assert [task["name"] for task in tasks if task["pid"] == 4] == [
        "aten.ones",
        "aten.mm fw layer0",
        "waiting for main",
        "all_reduce",
        "waiting for side",
        "aten.view",
        "reduce_scatter",
        "RecvTensor",
    ]
    assert __file__ in tasks[0]["args"]["stack"][0]
    assert max(task["ts"] + task["dur"] for task in tasks) == approx(seconds * 1e6)
    assert max(event["args"]["allocated"] for event in events_of(trace, "C")) == megabytes == 12
    assert simulator.report().seconds == seconds


@pytest.mark.parametrize(
    ("options", "processes"),
    [
        ({"group_workers": True}, ["Controller", "Device 0 [0-1]", "Device 1 [2-3]"]),
        ({"trace_mode": "controller_trace_only"}, ["Controller"]),
    ],
)
def test_what_a_trace_lists(simulate, tmp_path, options, processes):
    simulator = simulate(2, 2, **options)
    program(simulator.mesh)
    simulator.save_trace("trace.json")
    simulator.mesh.exit()
    assert processes_of(tmp_path / "trace.json") == processes
    assert any("aten.mm" in event["name"] for event in events_of(tmp_path / "trace.json", "X"))
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]


def test_pytorchs_own_tools_read_the_memory_snapshot(simulate, tmp_path):
    simulator = simulate(2, 2)
    kept = program(simulator.mesh)
    simulator.save_memory_snapshot("memory.pt")
    snapshot = pickle.loads((tmp_path / "memory.pt").read_bytes())
    assert [s["allocated_size"] for s in snapshot["segments"]] == [0, 0, 4 * kept.numel(), 0]
    actions = {entry["action"] for entry in snapshot["device_traces"][0]}
    assert actions == {"alloc", "free_requested", "free_completed"}
    assert "total_allocated: 3.8MiB" in _memory_viz.segsum(snapshot)
    assert "del " in _memory_viz.trace(snapshot)


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_labels_stay_text(simulate, tmp_path):
    simulator = simulate(2, 2)
    label, stream = '</title><script>alert("x")</script>', '"><img src=x onerror=y>'
    program(simulator.mesh)
    with monarch.set_meta(label), monarch.Stream(stream).activate():
        torch.ones(5000, 5000)
    page = simulator.display()
    page.save("page.html")
    for html in ((tmp_path / "page.html").read_text(encoding="utf-8"), page._repr_html_()):
        elements = Elements(html)
        assert {"svg", "path", "table"} <= elements.tags
        assert not elements.tags & {"script", "img", "link"}
        assert not elements.attributes & {"src", "href"}
        assert label in elements.text
        assert stream in elements.text


def test_a_simulator_that_ran_nothing_still_answers(simulate):
    simulator = simulate(2, 2)
    assert str(simulator.report()).splitlines() == [
        "0 s on 2 x 2 toy, peak memory 0 B of 953.7 MiB",
        "Ranks  Compute  Exposed comm  Idle  FLOP utilisation  Peak memory",
        "0-3        0 s           0 s   0 s              0.0%          0 B",
    ]
    assert "Ranks 0-3" in simulator.display()


def test_a_history_replays_as_if_run_on_that_hardware(simulate, tmp_path):
    recorder = simulate(2, 2, simulate_mode=SimulatorBackendMode.COMMAND_HISTORY)
    program(recorder.mesh)
    assert recorder.step() == (0, 0)
    recorder.mesh.exit()
    assert [path.name for path in tmp_path.iterdir()] == ["command_history.pkl"]
    direct = simulate(2, 2, hardware="a100")
    program(direct.mesh)
    assert Simulator.replay("command_history.pkl", hardware="a100").report() == direct.report()
    assert Simulator.replay("command_history.pkl").report().seconds < direct.report().seconds


def test_monarch_simulate_replays_a_version_1_history(simulate, fixtures, tmp_path, capsys):
    direct = simulate(2, 2)
    program(direct.mesh)
    inputs = fixtures / "history_v1.pkl", "--hardware", fixtures / "toy.toml"
    assert monarch_simulate(*inputs, "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["seconds"] == approx(direct.report().seconds)
    assert printed["peak_memory_bytes"] == direct.report().peak_memory_bytes
    assert monarch_simulate(*inputs, "--html", "h", "--trace", "t", "--memory", "m") == 0
    assert capsys.readouterr().out == f"{direct.report()}\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["h", "m", "t"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weights": 1}, "not a command history"),
        ({"version": 1, "commands": [argparse.Namespace()]}, "not a command history"),
        ({"version": 2, "commands": []}, "has version 2"),
        ({"version": 1, "hosts": 1, "gpus": 1, "commands": [("Free", (0, (), ()), 7)]}, "damaged"),
    ],
)
def test_a_bad_history_is_refused(tmp_path, capsys, content, message):
    torch.save(content, tmp_path / "bad.pkl")
    with pytest.raises(HistoryError, match=message):
        Simulator.replay(tmp_path / "bad.pkl")
    assert monarch_simulate(tmp_path / "bad.pkl") == 1
    assert message in capsys.readouterr().err


def test_the_ir_holds_commands_dependencies_and_lifetimes(simulate, tmp_path):
    with pytest.raises(AssertionError, match="Simulator IR does not exist"):
        simulate().export_ir("ir.pt")
    simulator = simulate(2, 2, build_ir=True, group_workers=True)
    program(simulator.mesh)
    simulator.export_ir("ir.pt")
    simulator.export_ir("ir.json")
    graph, exported = torch.load("ir.pt", weights_only=False), (tmp_path / "ir.json").read_text()
    assert isinstance(graph, IRGraph)
    commands = {command.command_name: command for command in graph.control_dag}
    product = commands["aten.mm fw layer0"]
    assert (product.devices, product.duration) == ([2, 3], approx(2000))
    assert commands["waiting for main"].control_dependencies == [product.command_id]
    content = json.loads(exported)
    assert (content["version"], content["devices"]) == (1, {"0": [0, 1], "2": [2, 3]})
    assert len(content["control_dag"]) == len(graph.control_dag)
    assert sum(e["size"] * (1 if e["event"] == "create" else -1) for e in content["data_dag"]) == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hosts": 0}, ValueError, "hosts must be at least 1"),
        ({"gpus": 1.5}, TypeError, "gpus must be a whole number"),
        ({"hosts": 10**9}, ValueError, "the most is"),
        ({"trace_mode": "all"}, ValueError, "trace_mode must be one of .*'stream_only'"),
        ({"hardware": "h200"}, ValueError, r"neither a preset \(a100, h100\)"),
        ({"upload_trace": True}, ValueError, "inside Meta"),
    ],
)
def test_bad_options_are_named(simulate, options, error, message):
    with pytest.raises(error, match=message):
        simulate(**options)
