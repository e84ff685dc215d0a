"""One-sided reads."""

from harness.model import MIB, PATIENCE, Row, bandwidth, beats, check, reaches

from groups import floors

SIZE = 64 * MIB

local = Row(
    "read_local",
    "64 MiB one-sided read, one host",
    "GB/s",
    [beats("torchmonarch", 6), reaches("memcpy", 0.4)],
    rounds=5,
)
remote = Row(
    "read_remote", "64 MiB one-sided read, two hosts", "GB/s", [reaches("plain socket", 0.7)], 5
)
state_dict = Row(
    "read_state_dict", "Reading a 300-tensor state dict", "GB/s", [reaches("one buffer", 0.7)], 5
)


def reading(hosts, count, tensors=None, backend=None):
    """Read one proc's memory from this one: as a buffer, or as a dict of `tensors` parts."""
    import torch

    from groups.owner import Owner, make

    owner = hosts.spawn_procs(per_host={"gpus": 1}).spawn("owner", Owner, SIZE, tensors)
    handle = owner.handle.call_one().get()
    target = make(SIZE, tensors, fill=0)
    parts = list(target.values()) if tensors else [target]
    first, last = parts[0], parts[-1]

    def read(i):
        first[0] = last[-1] = 0
        handle.read_into(target).get(timeout=PATIENCE)
        check((first[0].item(), last[-1].item()), (7, 7))

    read(0)
    if backend:
        check(handle.backend, backend)
    check(all(torch.all(part == 7) for part in parts), True)
    return bandwidth(read, count, sum(map(len, parts)))


def reading_here(count, tensors=None):
    from monarch.actor import this_host

    return reading(this_host(), count, tensors)


@local.case("ours", "torchmonarch")
@state_dict.case("one buffer", system="ours")
def _(effort):
    yield from reading_here(effort(6))


@local.case("memcpy", system="floor")
def _(effort):
    yield from floors.memcpy(SIZE, effort(6))


@state_dict.case("ours")
def _(effort):
    yield from reading_here(effort(6), tensors=300)


@remote.case("ours", needs_network=True)
def _(effort):
    from groups import on_monarch

    floors.start_in_second_namespace(on_monarch.worker_command(f"tcp://{floors.THERE}:20000"))
    yield from reading(on_monarch.attach([(floors.THERE, 20000)]), effort(6), backend="tcp")


@remote.case("plain socket", system="floor", needs_network=True)
def _(effort):
    yield from floors.tcp_stream(SIZE, effort(6), across_namespaces=True)
