import importlib
import os
import pickle
import signal
import warnings
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

from monarch.actor import Actor, endpoint, this_host
from monarch.config import configured
from monarch.rdma import (
    RDMAAction,
    RDMABuffer,
    RDMATcpFallbackWarning,
    TransferError,
    get_rdma_backend,
    share,
)

PATIENCE = 120

pytestmark = pytest.mark.filterwarnings("ignore::monarch.rdma.RDMATcpFallbackWarning")


class Worker(Actor):
    def __init__(self):
        self.state = {}

    @endpoint
    def run(self, function, *args):
        return function(self.state, *args)


@pytest.fixture(scope="module")
def workers():
    procs = this_host().spawn_procs({"procs": 2})
    yield procs.spawn("worker", Worker)
    procs.stop().get(timeout=PATIENCE)


@pytest.fixture(params=["", "socket"])
def paths(request):
    with configured(rdma_paths=request.param):
        yield request.param


def on(workers, rank, function, *args):
    return workers.slice(procs=rank).run.call_one(function, *args).get(timeout=PATIENCE)


def exposed(workers, value, how=RDMABuffer, rank=0):
    def keep(state, value):
        state["value"] = value
        return how(value)

    return on(workers, rank, keep, value)


def kept(workers, rank=0):
    return on(workers, rank, lambda state: state["value"])


@pytest.mark.parametrize("side", [3, 1200])
def test_read_and_write_any_shape_and_dtype(workers, paths, side):
    value = torch.arange(side * side).reshape(side, side).bfloat16()
    buffer, local = exposed(workers, value), torch.empty_like(value)
    assert buffer.size() == value.nbytes
    assert "worker" in buffer.owner
    buffer.read_into(local).get(timeout=PATIENCE)
    assert torch.equal(local, value)
    assert buffer.backend in (["unix"] if paths else ["process_vm", "unix"])
    buffer.write_from(-local).get(timeout=PATIENCE)
    assert torch.equal(kept(workers), -value)


def test_offsets_and_prefixes(workers):
    buffer, local = exposed(workers, bytearray(b"abcdef")), bytearray(b"........")
    buffer.write_from(b"A").get(timeout=PATIENCE)
    buffer.write(memoryview(b"EF"), 4).get(timeout=PATIENCE)
    buffer.read_into(local).get(timeout=PATIENCE)
    assert local == b"AbcdEF.."
    buffer.read_into(memoryview(local)[:2], offset=3, timeout=PATIENCE).get(timeout=PATIENCE)
    assert local == b"dEcdEF.."


@pytest.mark.parametrize(
    "module",
    ["monarch.tensor_engine", "monarch._src.tensor_engine.rdma", "monarch._src.rdma.rdma"],
)
def test_earlier_import_paths(module):
    if module == "monarch.tensor_engine":
        pytest.importorskip(module)
    earlier = importlib.import_module(module)
    assert earlier.RDMABuffer is RDMABuffer
    assert earlier.is_available()


async def test_futures_can_be_awaited(paths):
    data, local = bytearray(b"abcd"), bytearray(2)
    buffer = RDMABuffer(data)
    await buffer.read_into(local, 2, PATIENCE)
    await buffer.write_from(local, 0, PATIENCE)
    await buffer.drop()
    assert data == b"cdcd"


def test_local_memory_is_let_go_before_the_future_settles(workers, paths):
    buffer, local = exposed(workers, bytearray(2 << 20)), bytearray(2 << 20)
    buffer.read_into(local).get(timeout=PATIENCE)
    local.append(0)  # BufferError while anything has it exported
    buffer.drop().get(timeout=PATIENCE)
    with pytest.raises(TransferError, match="dropped"):
        buffer.read_into(local).get(timeout=PATIENCE)
    local.clear()


def test_procs_reach_the_controller_and_each_other(workers, paths):
    def add_one(state, buffer):
        local = np.empty(4, "i4")
        with configured(rdma_paths=paths):
            buffer.read_into(local).get()
            buffer.write_from(local + 1).get()
        buffer.drop().get()

    ours = np.arange(4, dtype="i4")
    on(workers, 1, add_one, exposed(workers, ours))
    on(workers, 1, add_one, RDMABuffer(ours))
    assert ours.tolist() == kept(workers).tolist() == [1, 2, 3, 4]


def test_transfers_go_on_while_the_owner_is_busy(workers, paths):
    def spin(state):
        state["value"][1] = 1
        while not state["value"][0]:
            pass
        return "released"

    buffer, seen = exposed(workers, bytearray(2)), bytearray(2)
    spinning = workers.slice(procs=0).run.call_one(spin)
    while not seen[1]:
        buffer.read_into(seen).get(timeout=PATIENCE)
    buffer.write_from(b"\1").get(timeout=PATIENCE)
    assert spinning.get(timeout=PATIENCE) == "released"


def test_memory_mapped_tensors(workers, paths, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_bytes(bytes(range(256)) * 64)

    def mapped(path):
        return torch.from_file(str(path), shared=True, size=1 << 14, dtype=torch.uint8)

    buffer = on(workers, 0, lambda state: RDMABuffer(mapped(source)))
    buffer.read_into(mapped(target)).get(timeout=PATIENCE)
    assert target.read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.ones(4, 4).t(), "1d contiguous"),
        (lambda: np.ones(8)[::2], "1d contiguous"),
        (lambda: memoryview(b"abcd")[::2], "1d contiguous"),
        (lambda: np.array([None]), "Python objects"),
        (lambda: torch.ones(2, device="meta"), "on meta"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: [1, 2], "got a list"),
        (lambda: torch.empty(0), "size 0"),
    ],
)
def test_unusable_data_is_explained(make, reason):
    with pytest.raises(ValueError, match=reason):
        RDMABuffer(make())


def test_sizes_are_checked_at_once():
    buffer = RDMABuffer(bytearray(4))
    with pytest.raises(ValueError, match="must be >= remote buffer size"):
        buffer.read_into(bytearray(3))
    with pytest.raises(ValueError, match="must be <= remote buffer size"):
        buffer.write_from(bytes(3), offset=2)
    with pytest.raises(ValueError, match="outside"):
        buffer.read_into(bytearray(4), offset=-1)
    with pytest.raises(ValueError, match="timeout"):
        buffer.read_into(bytearray(4), timeout=-1)


def test_exposed_memory_cannot_be_freed():
    tensor, data, local = torch.ones(4), bytearray(4), torch.zeros(4)
    buffers = RDMABuffer(tensor), RDMABuffer(data)
    with pytest.raises(RuntimeError, match="exposed"):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.view(-1).resize_(1 << 20)
    with pytest.raises(BufferError):
        data.clear()
    tensor.data = torch.zeros(4)
    buffers[0].read_into(local).get(timeout=PATIENCE)
    assert local.eq(1).all()
    buffers[1].drop().get(timeout=PATIENCE)
    data.clear()


def test_storage_moves_to_shared_memory_only_after_its_last_drop():
    tensor = torch.ones(4)
    for handle in [RDMABuffer(tensor), share([tensor[:2], tensor[2:]])]:
        with pytest.raises(RuntimeError, match="exposed"):
            tensor.share_memory_()
        handle.drop().get(timeout=PATIENCE)
    buffer = RDMABuffer(tensor.share_memory_())
    assert tensor.share_memory_().is_shared()  # it stays where it is
    buffer.drop().get(timeout=PATIENCE)


def test_owner_notices_a_storage_that_moved():
    tensor = torch.ones(4)
    buffer = RDMABuffer(tensor)
    torch.UntypedStorage._share_fd_cpu_(tensor.untyped_storage())  # as `resize_` does on a GPU
    with configured(rdma_paths="socket"), pytest.raises(TransferError, match="resized"):
        buffer.read_into(torch.empty(4)).get(timeout=PATIENCE)


def test_every_copy_of_a_dropped_buffer_fails(workers, paths):
    buffer = exposed(workers, bytearray(4))
    copy = pickle.loads(pickle.dumps(buffer))
    buffer.drop().get(timeout=PATIENCE)
    with pytest.raises(TransferError, match="dropped"):
        copy.read_into(bytearray(4)).get(timeout=PATIENCE)


def test_stopped_owner_gives_an_error(paths):
    procs = this_host().spawn_procs({"procs": 1})
    buffer = exposed(procs.spawn("worker", Worker), bytearray(4))
    buffer.read_into(bytearray(4)).get(timeout=PATIENCE)
    procs.stop().get(timeout=PATIENCE)
    with pytest.raises(TransferError, match="owner"):
        buffer.read_into(bytearray(4)).get(timeout=PATIENCE)


def is_frozen(pid):
    with suppress(psutil.NoSuchProcess):  # a thread ended as we looked
        threads = (psutil.Process(thread.id) for thread in psutil.Process(pid).threads())
        return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)
    return False


def test_frozen_owner_times_out(workers):
    buffer, pid = exposed(workers, bytearray(4)), on(workers, 0, lambda state: os.getpid())
    os.kill(pid, signal.SIGSTOP)
    try:
        while not is_frozen(pid):
            os.sched_yield()
        with configured(rdma_paths="socket"), pytest.raises(TimeoutError, match="did not finish"):
            buffer.read_into(bytearray(4), timeout=0.1).get(timeout=PATIENCE)
    finally:
        os.kill(pid, signal.SIGCONT)


def test_action_acts_as_if_in_order_and_repeats(workers, paths):
    first, second = (exposed(workers, bytearray([n]) * 4, rank=n) for n in (0, 1))
    carried, one, other = bytearray(4), bytearray(4), bytearray(4)
    relay = RDMAAction().read_remote(carried, second).write_remote(first, carried)
    for byte in b"xy":
        second.write_from(bytes([byte])).get(timeout=PATIENCE)
        relay.submit().get(timeout=PATIENCE)
        RDMAAction().read_remote(one, first).read_into(second, other).submit().get(timeout=PATIENCE)
        assert one == other == bytes([byte, 1, 1, 1])
    RDMAAction().submit().get(timeout=PATIENCE)
    first.drop().get(timeout=PATIENCE)
    with pytest.raises(TransferError, match="dropped"):
        relay.submit().get(timeout=PATIENCE)
    with pytest.raises(TypeError, match=r"read_remote\(local, buffer\)"):
        RDMAAction().read_remote(first, one)


def tree(fill, memory_format=torch.channels_last):
    ramp = torch.arange(120.0).reshape(2, 3, 4, 5) * fill
    return {
        "conv": torch.nn.Parameter(ramp.contiguous(memory_format=memory_format)),
        "rest": [torch.tensor(fill), torch.empty(0), np.full(3, fill), "ignored"],
        "strided": ramp[0, 0, 0].clone(),
    }


def same(one, other):
    pairs = [(one[name], other[name]) for name in ("conv", "strided")]
    pairs += zip(one["rest"][:3], other["rest"][:3], strict=True)
    return all(a.tolist() == b.tolist() for a, b in pairs)


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_share_moves_a_tree_whatever_its_strides(workers, paths, memory_format):
    shared = exposed(workers, tree(1), share)
    local = tree(0, memory_format) | {"strided": torch.zeros(10)[::2]}
    shared.read_into(local).get(timeout=PATIENCE)
    assert same(local, tree(1))
    shared.write_from(tree(2, memory_format)).get(timeout=PATIENCE)
    assert same(kept(workers), tree(2))


def test_share_lists_every_mismatch_and_copies_nothing(workers):
    shared = exposed(workers, {name: torch.ones(2) for name in "abcd"}, share)
    local = {"a": torch.zeros(2), "b": torch.zeros(1, 2), "c": torch.zeros(2).int(), "e": b""}
    with pytest.raises(ValueError) as raised:
        shared.read_into(local)
    assert str(raised.value).splitlines()[1:] == [
        "  ['d'] is missing here",
        "  ['e'] is not shared",
        "  ['b']: float32[1, 2] here, but float32[2] is shared",
        "  ['c']: int32[2] here, but float32[2] is shared",
    ]
    assert local["a"].eq(0).all()
    with pytest.raises(ValueError, match=r"Cannot share \['x'\]\[1\]"):
        share({"x": [torch.ones(1), torch.ones(4)[::2]]})
    with pytest.raises(ValueError, match="no tensor"):
        share({"lr": 0.1})


def test_shared_module_follows_in_place_updates(workers):
    shared, local = exposed(workers, torch.nn.Linear(4, 4), share), torch.nn.Linear(4, 4)
    on(workers, 0, lambda state: torch.nn.init.constant_(state["value"].bias, 3))
    shared.read_into(local.state_dict()).get(timeout=PATIENCE)
    assert local.bias.eq(3).all()


def test_backend_settings():
    with configured(rdma_disable_ibverbs=True):
        assert get_rdma_backend() == "tcp"
        with warnings.catch_warnings(record=True, action="always") as caught:
            RDMABuffer(bytearray(1))
        ours = [each for each in caught if each.category is RDMATcpFallbackWarning]
        assert [each.filename for each in ours] == [__file__]
        with configured(rdma_allow_tcp_fallback=False):
            assert get_rdma_backend() == "none"
            with pytest.raises(RuntimeError, match="rdma_allow_tcp_fallback"):
                RDMABuffer(bytearray(1))


@pytest.mark.gpu
@pytest.mark.parametrize("ours", ["cpu", "cuda"])
@pytest.mark.parametrize("theirs", ["cpu", "cuda"])
def test_gpu_memory(workers, paths, ours, theirs):
    def make(state):
        state["value"] = torch.arange(5 << 20, device=theirs)
        return RDMABuffer(state["value"])

    buffer, local = on(workers, 0, make), torch.zeros(5 << 20, dtype=torch.int64, device=ours)
    buffer.read_into(local).get(timeout=PATIENCE)
    assert torch.equal(local.cpu(), torch.arange(5 << 20))
    buffer.write_from(local.neg_()).get(timeout=PATIENCE)
    assert torch.equal(kept(workers), local.cpu())
    assert (buffer.backend == "cuda_ipc") == (ours == theirs == "cuda" and not paths)
    buffer.drop().get(timeout=PATIENCE)


def fill_late(tensor, value):
    torch.cuda._sleep(200_000_000)  # clock cycles, so that a copy which does not wait goes first
    tensor.fill_(value)


@pytest.mark.gpu
def test_gpu_transfer_follows_both_streams(workers, paths):
    def make(state):
        state["stream"] = torch.cuda.Stream()
        with torch.cuda.stream(state["stream"]):
            state["value"] = torch.zeros(1 << 20, device="cuda")
            return RDMABuffer(state["value"])

    def update(state, value):
        with torch.cuda.stream(state["stream"]):
            fill_late(state["value"], value)

    buffer = on(workers, 0, make)
    for value in (1, 2):  # the second time, no start-up delay hides a missing wait
        with torch.cuda.stream(torch.cuda.Stream()):
            local = torch.zeros(1 << 20, device="cuda")
            on(workers, 0, update, value)
            buffer.read_into(local).get(timeout=PATIENCE)
            assert local.eq(value).all()
            fill_late(local, -value)
            buffer.write_from(local).get(timeout=PATIENCE)
        assert kept(workers).eq(-value).all()
    buffer.drop().get(timeout=PATIENCE)


def gpu_tree(fill):
    flat = torch.arange(1000.0, device="cuda") * fill
    return {"view": flat[3:503], "half": flat.bfloat16(), "permuted": flat.view(10, 100).t()}


@pytest.mark.gpu
def test_gpu_tree_between_procs_is_freed_by_drop(workers, paths):
    def make(state):
        before = torch.cuda.memory_allocated()
        return share(gpu_tree(1)), before

    def pull(state, shared):
        local = {name: tensor.contiguous() for name, tensor in gpu_tree(0).items()}
        with configured(rdma_paths=paths):
            shared.read_into(local).get()
        expected = gpu_tree(1)
        return shared.backend, all(torch.equal(local[name], expected[name]) for name in local)

    shared, before = on(workers, 0, make)
    for rank in (1, 1, 0):
        assert on(workers, rank, pull, shared) == ("unix" if paths else "cuda_ipc", True)
    shared.drop().get(timeout=PATIENCE)
    assert on(workers, 0, lambda state: torch.cuda.memory_allocated()) <= before


@pytest.mark.gpu
def test_gpu_tensor_that_grew_gives_an_error(workers, paths):
    def make(state):
        tensor = torch.zeros(4, device="cuda")
        buffer = RDMABuffer(tensor)
        tensor.resize_(1 << 20)
        return buffer

    with pytest.raises(TransferError, match="resized"):
        on(workers, 0, make).read_into(torch.empty(4, device="cuda")).get(timeout=PATIENCE)


@pytest.mark.gpu
def test_spawning_and_cpu_transfers_leave_cuda_alone(run_script):
    script = """
        import torch
        from monarch.actor import Actor, endpoint, this_host
        from monarch.rdma import RDMABuffer

        class Node(Actor):
            @endpoint
            def expose(self):
                return torch.cuda.is_initialized(), RDMABuffer(torch.ones(4, device="cuda"))

        node = this_host().spawn_procs({"procs": 1}).spawn("node", Node)
        early, buffer = node.expose.call_one().get()
        local = torch.zeros(4)
        buffer.read_into(local).get()
        print(early, torch.cuda.is_initialized(), local.sum().item())
    """
    assert run_script(script).stdout.split()[-3:] == ["False", "False", "4.0"]


def test_backward_through_an_overwritten_weight_raises():
    source = torch.full((2,), 5.0)
    buffer, shared = RDMABuffer(source), share([source])
    for read in (
        buffer.read_into,
        lambda weight: shared.read_into([weight.detach()]),
        lambda weight: RDMAAction().read_remote(weight, buffer).submit(),
    ):
        weight = torch.ones(2, requires_grad=True)
        loss = weight.square().sum()
        read(weight).get(timeout=PATIENCE)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            frozen = torch.ones(2)
        read(frozen).get(timeout=PATIENCE)
        assert frozen.tolist() == [5, 5]
    buffer.drop().get(timeout=PATIENCE)
    shared.drop().get(timeout=PATIENCE)
