"""The `monarch` command's frame, its plugins, and the commands that need no hosts."""

import json
import os
from importlib.metadata import entry_points

import pytest

from monarch.tools import commands
from monarch.tools._cli import frame, servers
from monarch.tools._cli.run import _addresses
from monarch.tools.cli import main
from monarch.tools.components.hyperactor import proc_mesh
from monarch.tools.mesh_spec import MeshSpec, ServerSpec


@pytest.fixture
def monarch(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*words):
        try:
            main(words)
            status = 0
        except SystemExit as end:
            status = end.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def third_party(tmp_path):
    info = tmp_path / "greeter-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[monarch.commands]\ngreet = greeter_command\nwreck = greeter_missing\nodd = os\n"
        "half = greeter_half\n"
    )
    (tmp_path / "greeter_half.py").write_text(
        "HELP = run = ''\ndef add_arguments(parser): parser.add_argument('a'); 1 / 0\n"
    )
    (tmp_path / "greeter_command.py").write_text(
        "HELP = 'say hello, 100% of the time'\n"
        "def add_arguments(parser):\n"
        "    parser.add_argument('status', type=int)\n"
        "    parser.add_argument('--json', action='store_true')\n"
        "def run(args):\n"
        "    print('hello', args.json)\n"
        "    return 10 // args.status\n"
    )


def test_usage(monarch):
    assert monarch()[0] == 1
    assert monarch("--help")[0] == 0
    assert monarch("nonsense")[0] == 2
    assert monarch("context", "ls", "--nonsense")[0] == 2
    assert monarch("run", "-n", "0", "script.py")[0] == 2
    for entry in entry_points(group=frame.GROUP):
        if entry.value.startswith("monarch.tools"):
            status, out, _ = monarch(entry.name, "--help")
            assert (status, "--json" in out, "broken" in out) == (0, True, False)


def test_a_plugin_is_found_and_a_broken_one_spoils_nothing(third_party, monarch):
    assert monarch("greet", "5") == (2, "hello False\n", "")
    assert monarch("--json", "greet", "11") == (0, "hello True\n", "")
    status, _, err = monarch("greet", "0")
    assert (status, err.count("\n"), "ZeroDivisionError" in err) == (1, 1, True)
    with pytest.raises(ZeroDivisionError):
        monarch("greet", "0", "--traceback")

    status, out, _ = monarch("--help")
    assert (status, "100% of the time" in out, "broken" in out) == (0, True, True)
    status, _, err = monarch("wreck", "--anything")
    assert (status, "uninstall greeter" in err) == (1, True)

    status, out, _ = monarch("plugins", "commands", "--json")
    errors = {plugin["name"]: plugin["error"] for plugin in json.loads(out)}
    assert (status, errors["greet"], errors["doctor"]) == (1, None, None)
    assert "greeter_missing" in errors["wreck"]
    assert "needs HELP" in errors["odd"]
    assert "ZeroDivisionError" in errors["half"] and "ZeroDivisionError" in monarch("half")[2]


def test_a_command_of_an_absent_extra_names_it(monarch, monkeypatch):
    monkeypatch.setattr(frame, "entry_points", lambda group: entry_points(group="none"))
    status, _, err = monarch("stacks")
    assert (status, "'debugger' extra" in err) == (1, True)


def test_contexts(monarch):
    assert monarch("context", "create", "big")[:2] == (0, "  big\n* default\n")
    assert monarch("context", "use", "big")[1] == "* big\n  default\n"
    assert os.readlink(".monarch/job_state.pkl") == "big/state.pkl"
    assert monarch("kill")[:2] == (0, "Context big has no job\n")
    assert monarch("context", "rm", "big")[1] == "* default\n"
    for words in ("use", "big"), ("create", "../up"), ("create", "batch"), ("create",):
        assert monarch("context", *words)[0] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["exec", "-e", "A", "true"], "NAME=VALUE"),
        (["exec", "--per-host", "gpus=x", "true"], "whole numbers"),
        (["exec", "--point", "", "true"], "whole numbers"),
        (["worker", "--port", "99999"], "from 0 to 65535"),
        (["run", "--nnodes", "two", "a.py"], "MIN:MAX"),
        (["run", "--node_rank=1", "a.py"], "once, not on each host"),
        (["run", "--colour=3", "a.py"], "monarch run: error: unrecognized arguments: --colour=3"),
        (["ps", "--timeout", "nan"], "positive number of seconds"),
    ],
)
def test_a_bad_value_is_a_usage_error(monarch, words, message):
    status, _, err = monarch(*words)
    assert status == 2 and message in err


def test_mistakes_about_jobs_are_named(monarch, tmp_path):
    (tmp_path / "my jobs").mkdir()
    (tmp_path / "my jobs/no_job_here.py").write_text("value = 1")
    assert "monarch apply MODULE.JOB" in monarch("exec", "true")[2]
    assert "TypeError" in monarch("apply", "os.path")[2]
    assert "write jobs.job" in monarch("apply", "jobs.py")[2]
    assert "not a job" in monarch("apply", f"{tmp_path}/my jobs/no_job_here.py:value")[2]
    assert "no script" in monarch("run", "missing.py")[2]
    assert "host list is empty" in monarch("run", "--hosts", " # none", "a.py")[2]


def test_component_arguments_as_people_type_them():
    given = ["meshes=a:1:cpu.small, b:2:cpu.small  port = 7 # note\r\n", "env=A=1,B=x y"]
    assert servers.component_arguments(proc_mesh, given) == {
        "meshes": ["a:1:cpu.small", "b:2:cpu.small"],
        "port": 7,
        "env": {"A": "1", "B": "x y"},
    }
    with pytest.raises(ValueError, match="port must be of type int"):
        servers.component_arguments(proc_mesh, ["port=x"])
    with pytest.raises(ValueError, match="no argument 'mesh'"):
        servers.component_arguments(proc_mesh, ["mesh=a"])


def test_worker_lists():
    assert _addresses(["n[1-2], ::1 n3:7", "ipc://a"]) == [
        *("tcp://n1:26600", "tcp://n2:26600", "tcp://[::1]:26600", "tcp://n3:7", "ipc://a")
    ]


def test_info_and_kill(monarch, monkeypatch):
    from monarch.tools._servers.torchx import app_state

    server = ServerSpec("7", app_state("RUNNING"), [MeshSpec("a", 2)], "slurm")
    killed = []
    monkeypatch.setattr(commands, "info", {"slurm:///7": server}.get)
    monkeypatch.setattr(commands, "kill", killed.append)
    assert json.loads(monarch("info", "slurm:///7")[1]) == server.to_json()
    assert monarch("info", "slurm:///8") == (0, "", "Server: slurm:///8 does not exist\n")
    assert monarch("info", "slurm:///8", "--json")[:2] == (1, "null\n")
    assert [monarch("kill", f"slurm:///{id}")[0] for id in (7, 8)] == [0, 1]
    assert killed == ["slurm:///7"]


def test_create_prints_the_request(monarch):
    pytest.importorskip("torchx")
    words = "create", "-s", "slurm", "--dryrun", "-arg", "meshes=trainer:2:cpu.small"
    status, out, _ = monarch(*words, "-cfg", "partition=big")
    assert (status, "trainer-1" in out, "--partition=big" in out) == (0, True, True)
    assert "no option 'part'" in monarch(*words, "-cfg", "part=big")[2]
