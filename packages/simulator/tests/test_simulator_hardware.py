"""Hardware files, profiles and `monarch calibrate`."""

import argparse
import json
from importlib.metadata import entry_points

import pytest
import torch
from pytest import approx

from monarch.simulator import HardwareError, load_hardware, save_hardware


def monarch_calibrate(*argv):
    command = entry_points(group="monarch.commands")["calibrate"].load()
    parser = argparse.ArgumentParser(description=command.HELP)
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, argv)))


@pytest.fixture
def hardware_file(tmp_path):
    def write(text):
        (tmp_path / "mine.toml").write_text(text)
        return tmp_path / "mine.toml"

    return write


def test_a_file_may_change_a_few_keys_of_a_preset(hardware_file):
    mine = load_hardware(hardware_file('base = "a100"\nlinks.between_hosts.bandwidth = 1e9'))
    preset = load_hardware("A100")
    assert (mine.name, mine.device) == ("mine", preset.device)
    assert mine.between_hosts.bandwidth == 1e9
    assert mine.between_hosts.latency == preset.between_hosts.latency


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("device.memory_bandwith = 1", "device.memory_bandwith .* mean 'memory_bandwidth'"),
        ("device.memory_bytes = '80GB'", "device.memory_bytes must be a number above 0"),
        ("device.flops.bfloat16 = nan", "device.flops.bfloat16 must be a number"),
        ("device.flops.bf16 = 1", "device.flops.bf16 is not a known key"),
        ("device.compute_efficiency = 80", "device.compute_efficiency must be a share"),
        ("links.within_host.latency = -1", "links.within_host.latency must be"),
        ("links.between_hosts = 5", "links.between_hosts must be a table"),
        ("op_seconds.aten.mm = 1", "op_seconds.aten is a table. Quote"),
        ("[[measurements]]\nprocs = 1\nops = [[1]]", r"measurements\[0\].ops\[0\] must be"),
        ("version = 2", "version is 2"),
        ("device = = 1", "cannot be parsed.*line 2"),
    ],
)
def test_a_bad_file_names_the_key_at_fault(hardware_file, line, message):
    with pytest.raises(HardwareError, match=f"mine.toml.*{message}"):
        load_hardware(hardware_file(f'base = "h100"\n{line}'))


def test_a_missing_key_is_named(hardware_file, fixtures):
    text = (fixtures / "toy.toml").read_text().replace("memory_bytes = 1e9", "")
    with pytest.raises(HardwareError, match="device.memory_bytes is missing"):
        load_hardware(hardware_file(text))


def test_a_stated_time_overrides_the_roofline(simulate, hardware_file):
    times = '"aten.mm" = 2.0\n"aten.mm:(4x4)x(4x4):float32" = 0.25'
    simulator = simulate(hardware=hardware_file(f'base = "h100"\n[op_seconds]\n{times}'))
    for side in (4, 5):
        torch.empty(side, side) @ torch.empty(side, side)
    assert simulator.report().seconds == approx(2.25)


@pytest.mark.parametrize("name", ["copy.toml", "copy.json"])
def test_a_profile_survives_saving(fixtures, tmp_path, name):
    profile = load_hardware(fixtures / "profile_v1.toml")
    save_hardware(profile, tmp_path / name)
    assert load_hardware(tmp_path / name) == profile


@pytest.mark.parametrize(
    ("procs", "side", "seconds"),
    [(1, 1000, 0.01), (2, 1000, 0.02), (2, 2000, 0.16), (8, 1000, 0.02)],
)
def test_a_version_1_profile_prices_ops_by_its_samples(simulate, fixtures, procs, side, seconds):
    simulator = simulate(1, procs, hardware=fixtures / "profile_v1.toml")
    torch.empty(side, side) @ torch.empty(side, side)
    assert simulator.report().seconds == approx(seconds, rel=0.03)


@pytest.mark.parametrize(("nbytes", "seconds"), [(10**4, 1e-3), (10**5, 2e-3), (10**6, 4e-3)])
def test_a_version_1_profile_prices_collectives_by_its_samples(simulate, fixtures, nbytes, seconds):
    simulator = simulate(1, 2, hardware=fixtures / "profile_v1.toml")
    torch.empty(nbytes // 4).reduce_("gpu")
    assert simulator.report().groups[0].exposed_communication_seconds == approx(seconds)


def test_monarch_calibrate_writes_a_profile_that_prices_a_program(simulate, tmp_path, capsys):
    options = "--device", "cpu", "--procs", 2, "--quick", "--json"
    assert monarch_calibrate("-o", tmp_path / "here.toml", *options) == 0
    path = json.loads(capsys.readouterr().out)["path"]
    (measured,) = load_hardware(path).measurements
    assert {"aten.mm", "aten.gelu", "aten.addcdiv_"} <= {sample.op for sample in measured.ops}
    simulator = simulate(1, 2, hardware=path)
    torch.empty(16, 48) @ torch.empty(48, 48)
    torch.empty(2**16).reduce_("gpu")
    product = next(s for s in measured.ops if s[:4] == ("aten.mm", "float32", "cc", 2 * 16 * 48**2))
    transfer = max(s for s in measured.transfers if s.kind == "all_reduce")
    expected = product.seconds + transfer.seconds + 4 * measured.launch_seconds
    assert simulator.report().seconds == approx(expected)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--procs", 0], "procs must be at least 1"),
        (["--dtypes", "fp32"], "Choose from float32"),
        (["-o", "absent/profile.toml"], "Cannot write absent/profile.toml"),
    ],
)
def test_monarch_calibrate_refuses_bad_options(tmp_path, monkeypatch, capsys, argv, message):
    monkeypatch.chdir(tmp_path)
    assert monarch_calibrate(*argv) == 1
    assert message in capsys.readouterr().err
