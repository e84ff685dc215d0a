import importlib
import importlib.metadata
import textwrap
from unittest import mock

import cloudpickle
import pytest

from monarch._core import plugins
from monarch._core.alias_table import ALIASES


@pytest.fixture
def plugin(tmp_path):
    """Lay out a distribution beside the script, as an installer would."""

    def install(name, code, entry_points):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "entry_points.txt").write_text(textwrap.dedent(entry_points))

    return install


@pytest.mark.parametrize("group", ["monarch.api", "monarch.aliases", "monarch.transports"])
def test_discovery_agrees_with_the_standard_library(group):
    expected = {(e.name, e.value) for e in importlib.metadata.entry_points(group=group)}
    assert {(e.name, e.value) for e in plugins.all_entries(group)} == expected


def test_importing_monarch_loads_nothing_else(run_script):
    done = run_script("import sys, monarch; print([m for m in sys.modules if 'monarch.' in m])")
    assert done.stdout.strip() == "[]"


def test_an_alias_loads_no_other_package(run_script):
    done = run_script("""
        import sys, monarch._src.actor.shape
        print([m for m in sys.modules if m.startswith(("torch", "monarch.")) and "._" not in m])
    """)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_a_plugin_adds_names_and_a_broken_one_breaks_nothing_else(plugin, run_script):
    plugin(
        "good",
        """
        import os
        def greet(): return "hello"
        def count(mesh): return len(mesh)
        def hook(): os.environ["HOOKED"] = "yes"
        ALIASES = {"monarch.old.place": {"hi": "good:greet"}, "monarch.greet": {"*": "good"}}
        """,
        """
        [monarch.api]
        greet = good:greet
        ProcMesh.count = good:count
        [monarch.proc_hooks]
        good = good:hook
        [monarch.aliases]
        good = good:ALIASES
        """,
    )
    plugin(
        "broken",
        "raise OSError('no licence')",
        """
        [monarch.api]
        wave = broken:wave
        [monarch.proc_hooks]
        broken = broken:hook
        [monarch.aliases]
        broken = broken:ALIASES
        """,
    )
    done = run_script("""
        import os
        import monarch, monarch.greet
        from monarch.actor import Actor, endpoint, this_host
        from monarch.old.place import hi

        class Reader(Actor):
            @endpoint
            def read(self):
                return os.environ["HOOKED"]

        procs = this_host().spawn_procs({"gpus": 1})
        print(monarch.greet(), hi(), procs.count(), procs.spawn("r", Reader).read.call_one().get())
        try:
            monarch.wave
        except ImportError as error:
            print(error)
    """)
    first, second = done.stdout.splitlines()
    assert first == "hello hello 1 yes"
    assert "'wave'" in second and "OSError: no licence" in second
    assert "Skipping the monarch.aliases plugin 'broken'" in done.stderr
    assert "Skipping the monarch.proc_hooks plugin 'broken'" in done.stderr


def test_an_absent_member_names_its_extra(monkeypatch):
    monkeypatch.setattr(plugins, "entries", lambda group: {})
    monkeypatch.setattr(plugins, "_members", {})
    with pytest.raises(AttributeError, match=r"pip install '.\[tensor-engine\]'"):
        plugins.member("ProcMesh", "activate")
    with pytest.raises(AttributeError, match="no attribute 'actviate'"):
        plugins.member("ProcMesh", "actviate")


@pytest.mark.parametrize("name", sorted(ALIASES))
def test_every_row_of_the_core_table_resolves(name):
    module = importlib.import_module(name)
    for alias, target in ALIASES[name].items():
        if alias != "*":
            assert getattr(module, alias) is plugins.resolve(target)
    assert cloudpickle.loads(cloudpickle.dumps(module)) is module


@pytest.mark.parametrize("alias", ["monarch._src.actor.host_mesh", "monarch.actor_mesh"])
def test_patching_an_alias_patches_the_real_name_and_restores_it(alias):
    import monarch.actor

    original = monarch.actor.this_host
    with mock.patch(f"{alias}.this_host", "patched"):
        assert monarch.actor.this_host == "patched"
    assert monarch.actor.this_host is original


def test_the_classic_module_has_the_classic_names():
    from monarch.actor import ActorMesh, current_rank
    from monarch.actor_mesh import ActorMeshRef, MonarchContext

    assert ActorMeshRef is ActorMesh
    assert MonarchContext.get().point == current_rank()


def test_unknown_names_stay_unknown():
    import monarch

    assert not hasattr(monarch, "nothing")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("monarch._src.nothing")
    with pytest.raises(ImportError):
        from monarch._src.actor.shape import nothing  # noqa: F401


def test_torchmonarch_in_the_same_environment_is_reported(tmp_path, run_script):
    site = tmp_path / "site"
    (site / "monarch/_src").mkdir(parents=True)
    (site / "monarch/__init__.py").touch()
    (site / "monarch/actor_mesh.py").write_text("raise SystemExit('the other package')")
    (site / "torchmonarch-0.7.0.dist-info").mkdir()
    done = run_script("import sys; sys.path.append('site'); import monarch.actor_mesh")
    assert "torchmonarch is installed" in done.stderr
