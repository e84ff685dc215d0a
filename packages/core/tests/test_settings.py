from datetime import timedelta

import pytest

from monarch import config
from monarch._core import settings


@pytest.fixture(autouse=True)
def restored():
    with config.configured():
        yield


@pytest.mark.parametrize(
    ("given", "shown", "seconds"),
    [
        ("90s", "1m 30s", 90),
        ("1h30min", "1h 30m", 5400),
        (" 1.5 s ", "1s 500ms", 1.5),
        ("0ms", "0s", 0),
        (timedelta(milliseconds=100), "100ms", 0.1),
    ],
)
def test_durations_read_back_normalised(given, shown, seconds):
    config.configure(cleanup_timeout=given)
    config.configure(**config.get_runtime_config())
    assert config.get_runtime_config() == {"cleanup_timeout": shown}
    assert settings.get("cleanup_timeout") == seconds


@pytest.mark.parametrize(
    "bad",
    [
        {"cleanup_timeout": 30},
        {"cleanup_timeout": "30"},
        {"cleanup_timeout": "-1s"},
        {"cleanup_timeout": ""},
        {"enable_log_forwarding": "yes"},
        {"cast_fanout": 0},
        {"cast_fanout": True},
        {"proc_start_method": "spawn"},
    ],
)
def test_a_bad_value_changes_nothing(bad):
    with pytest.raises(TypeError, match=next(iter(bad))):
        config.configure(host_timeout="1s", **bad)
    assert config.get_runtime_config() == {}


def test_the_default_transport_reads_back_as_an_enum_and_travels_as_text():
    from monarch.actor import ChannelTransport

    assert config.get_global_config()["default_transport"] is ChannelTransport.Unix
    config.configure(default_transport=ChannelTransport.TcpWithLocalhost)
    assert config.get_global_config()["default_transport"] is ChannelTransport.TcpWithLocalhost
    assert settings.snapshot()["default_transport"] == "TcpWithLocalhost"


def test_a_proc_starts_with_its_spawners_settings(patience):
    from monarch.actor import Actor, endpoint, this_host

    class Reader(Actor):
        @endpoint
        def read(self):
            return config.get_runtime_config()

    with config.configured(cleanup_timeout="90s"):
        procs = this_host().spawn_procs()
    assert procs.spawn("r", Reader).read.call_one().get(patience) == {"cleanup_timeout": "1m 30s"}


def test_an_unknown_key_warns_and_suggests():
    with pytest.warns(UserWarning, match="invalid configuration key.*mean 'cleanup_timeout'"):
        config.configure(cleanup_timout="1s")
    assert settings.get("cleanup_timeout") == 3


def test_configured_nests_and_restores_after_an_error():
    with config.configured(cast_fanout=2):
        with pytest.raises(KeyError), config.configured(host_timeout="1m") as merged:
            assert (merged["cast_fanout"], merged["host_timeout"]) == (2, "1m")
            raise KeyError
        assert config.get_runtime_config() == {"cast_fanout": 2}
        config.clear_runtime_config()
        assert config.get_global_config()["cast_fanout"] == 8


def test_the_environment_lies_between_defaults_and_configure(run_script):
    done = run_script(
        """
        import monarch
        monarch.configure(cast_fanout=3)
        now = monarch.get_global_config()
        print(now["cast_fanout"], now["cleanup_timeout"], now["host_timeout"])
        monarch.clear_runtime_config()
        print(monarch.get_global_config()["cast_fanout"], now["enable_log_forwarding"])
        """,
        env={
            "MONARCH_CAST_FANOUT": "5",
            "HYPERACTOR_CLEANUP_TIMEOUT": "7s",
            "MONARCH_ENABLE_LOG_FORWARDING": "True",
            "MONARCH_HOST_TIMEOUT": "soon",
        },
    )
    assert done.stdout.splitlines() == ["3 7s 10s", "5 True"]
    assert "Ignoring MONARCH_HOST_TIMEOUT=soon" in done.stderr


@config.parametrize_config(cast_fanout=[2, 3])
@config.parametrize_config_pointwise(host_timeout=["1s", "2s"], cleanup_timeout=["1s", "2s"])
async def test_parametrized_settings_are_in_force(request):
    assert f"cast_fanout={settings.get('cast_fanout')}" in request.node.name
    assert settings.get("host_timeout") == settings.get("cleanup_timeout") < 3
