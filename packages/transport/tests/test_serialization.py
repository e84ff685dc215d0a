import collections
import dataclasses
import enum
import gc
import os
import pickle
import random
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from monarch.transport import add_reducer, dumps, loads, unpicklable_part

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sent(obj):
    body, buffers = dumps(obj)
    return memoryview(body), buffers and [memoryview(bytearray(buffer)) for buffer in buffers]


def round_trip(obj):
    return loads(*sent(obj))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@settings(max_examples=30)
@given(
    st.recursive(
        st.none() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_plain_values(value):
    assert round_trip(value) == value


@pytest.mark.parametrize("size", [5000, 1 << 16, (1 << 17) - 9, 1 << 17, 3 << 20])
def test_long_values_of_every_kind(size):
    data = random.Random(size).randbytes(size)
    value = [data, "é" * size, bytearray(data), list(range(size // 16)), data, np.arange(size)]
    *copy, array = round_trip(value)
    assert copy == value[:-1]
    assert [type(item) for item in copy] == [bytes, str, bytearray, list, bytes]
    assert copy[0] is copy[4]
    assert np.array_equal(array, value[-1])


def test_large_payloads_are_not_copied_by_dumps_or_loads():
    data, tensor = bytes(1 << 20), torch.zeros(1 << 20)
    body, buffers = dumps((data, tensor))
    assert len(body) < 1000
    assert any(buffer.obj is data for buffer in buffers)
    assert loads(body, buffers)[1].data_ptr() == tensor.data_ptr()


DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)


@pytest.mark.parametrize("rows", [2, 2048])
def test_every_dtype(rows):
    raw = torch.arange(rows * 32).remainder(2).to(torch.uint8).view(rows, 32)
    for dtype in DTYPES:
        if not str(dtype).startswith("torch.q"):
            copy = round_trip(raw.view(dtype))
            assert copy.dtype == dtype
            assert torch.equal(copy.view(torch.uint8), raw)


VIEWS = {
    "whole": lambda t: t,
    "0-d": lambda t: t[1, 1, 1, 1],
    "empty": lambda t: t[:, :0],
    "offset": lambda t: t[1],
    "strided": lambda t: t[:, ::2, 1:],
    "permuted": lambda t: t.permute(2, 0, 3, 1),
    "expanded": lambda t: t[:1].expand(3, -1, -1, -1),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "conjugate": lambda t: torch.complex(t, t).conj(),
    "negated": lambda t: torch.complex(t, t).conj().imag,
}


@pytest.mark.parametrize("side", [3, 16])
@pytest.mark.parametrize("view", VIEWS)
def test_views(view, side):
    tensor = VIEWS[view](noise(side, side, side, side))
    copy = round_trip(tensor)
    assert torch.equal(copy, tensor)
    assert copy.untyped_storage().nbytes() == tensor.nbytes
    assert copy._base is None
    if view in ("permuted", "channels_last"):
        assert copy.stride() == tensor.stride()
    copy.add_(1)
    assert not copy.numel() or not torch.equal(copy, tensor)


LAYOUTS = {
    "coo": lambda t: t.to_sparse(),
    "csr": lambda t: t.to_sparse_csr(),
    "csc": lambda t: t.to_sparse_csc(),
    "bsr": lambda t: t.to_sparse_bsr((2, 2)),
    "bsc": lambda t: t.to_sparse_bsc((2, 2)),
    "mkldnn": lambda t: t.to_mkldnn() if torch.backends.mkldnn.is_available() else t,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    dense = noise(128, 128).relu()
    tensor = LAYOUTS[layout](dense)
    copy = round_trip(tensor)
    assert copy.layout == tensor.layout
    assert torch.equal(copy.to_dense(), dense)


def test_quantized_meta_and_nested_tensors():
    quantized = torch.quantize_per_tensor(noise(9), 0.1, 3, torch.qint8)
    assert torch.equal(round_trip(quantized).dequantize(), quantized.dequantize())
    meta = round_trip(torch.empty(3, 4, device="meta", requires_grad=True))
    assert (meta.is_meta, meta.shape, meta.requires_grad) == (True, (3, 4), True)
    for layout in (torch.strided, torch.jagged):
        parts = [noise(2, 3), noise(4, 3)]
        copy = round_trip(torch.nested.nested_tensor(parts, layout=layout))
        assert all(map(torch.equal, copy.unbind(), parts))


def test_subclass_keeps_its_type_and_attributes():
    class Tagged(torch.Tensor):
        pass

    tensor = noise(200, 200).as_subclass(Tagged)
    tensor.tag = "x"
    copy = round_trip(tensor)
    assert (type(copy), copy.tag) == (Tagged, "x")
    assert torch.equal(copy, tensor)


def test_module_keeps_ties_and_trains():
    model = torch.nn.Sequential(torch.nn.Linear(99, 99), torch.nn.Linear(99, 99))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False).note = "frozen"
    copy, loss = round_trip((model, model(noise(99)).sum()))
    assert copy[0].weight is copy[1].weight
    assert type(copy[0].weight) is torch.nn.Parameter
    assert (copy[0].bias.requires_grad, copy[0].bias.note) == (False, "frozen")
    assert loss.requires_grad and loss.is_leaf
    copy(noise(99)).sum().backward()
    with torch.no_grad():
        copy[0].weight -= copy[0].weight.grad
    assert not torch.equal(copy[0].weight, model[0].weight)


@pytest.mark.parametrize(
    "mode", [FakeTensorMode, torch.inference_mode, lambda: torch.device("meta")]
)
def test_active_modes_are_ignored(mode):
    tensors = [noise(3), noise(200, 200)[:, ::2], noise(4, 4).to_sparse()]
    with mode():
        copies = round_trip(tensors)
    for copy, tensor in zip(copies, tensors, strict=True):
        assert type(copy) is torch.Tensor and not copy.is_inference()
        assert torch.equal(copy.to_dense(), tensor.to_dense())


@pytest.mark.parametrize("side", [0, 3, 200])
@pytest.mark.parametrize("dtype", ["f4", ">i2", "q", "M8[s]", "U3", "i1,f8", "O", "?"])
def test_numpy_arrays_arrive_writable(dtype, side):
    whole = np.arange(side * side).reshape(side, side).astype(dtype)
    whole.flags.writeable = False
    for array in (whole, whole.T, whole[::2, ::-1], whole[:1, :1].reshape(-1)[:1].squeeze()):
        copy = round_trip(array)
        assert copy.dtype == array.dtype
        assert np.array_equal(copy, array)
        assert copy.flags.writeable or not array.nbytes


def test_buffers_keep_a_temporary_tensor_alive():
    body, buffers = dumps(torch.full((1 << 20,), 7.0))
    gc.collect()
    torch.zeros(1 << 20)
    assert loads(body, buffers).eq(7).all()


def test_reducers_can_call_dumps_from_many_threads():
    class Envelope:
        def __init__(self, content):
            self.content = content

    add_reducer(Envelope, lambda envelope: (pickle.loads, (dumps(envelope.content)[0],)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: round_trip([n, Envelope([n]), n]), range(400)))
    assert results == [[n, [n], n] for n in range(400)]


def test_failure_leaves_nothing_behind_for_the_next_message():
    with pytest.raises(TypeError):
        dumps([np.zeros(1 << 16), bytes(1 << 20), threading.Lock()])
    assert dumps(1) == (pickle.dumps(1, 5), None)


def test_class_that_comes_home_is_untouched():
    log = []

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Item:
        colour: Colour
        made = 0

        def note(self):
            log.append(self.colour)

    message = sent(Item(Colour.RED))
    Item.made = 5
    loads(*message).note()
    assert (log, Item.made) == ([Colour.RED], 5)


def test_worker_keeps_class_state_until_the_class_changes(tmp_path):
    script = """
        import dataclasses, enum, linecache, multiprocessing, traceback, typing
        from monarch.transport import dumps, loads

        def work(pipe):
            while body := pipe.recv():
                try:
                    pipe.send(loads(body).step())
                except ZeroDivisionError:
                    pipe.send(traceback.format_exc())

        ours, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        fork.Process(target=work, args=(theirs,), daemon=True).start()

        def call(obj):
            ours.send(dumps(obj)[0])
            return ours.recv()

        CONFIG, TOTAL = {"step": -1}, 0

        class Counter:
            calls = 0
            def step(self):
                global TOTAL
                TOTAL += CONFIG["step"]
                Counter.calls += 1
                return Counter.calls, TOTAL

        assert [call(Counter()) for _ in range(3)] == [(1, -1), (2, -2), (3, -3)]
        CONFIG["step"] = -2
        assert [call(Counter()) for _ in range(2)] == [(1, -2), (2, -4)]
        Counter.step = lambda self: "patched"
        assert call(Counter()) == "patched"

        @dataclasses.dataclass
        class Data:
            x: int
            def step(self):
                return helper(self.x)

        def helper(x):
            return x + 1

        assert [call(Data(n)) for n in (1, 2)] == [2, 3]
        assert dumps(Data(1)) == dumps(Data(1)) and b"_stateless" in dumps(Data(1))[0]

        def helper(x):
            return x + OFFSET

        for OFFSET in (10, 20):
            assert call(Data(1)) == 1 + OFFSET

        class Mode(enum.Enum):
            FAST = 1

        class Pair(typing.NamedTuple):
            mode: Mode
            def step(self):
                return self.mode.name

        assert call(Pair(Mode.FAST)) == "FAST"
        Pair.step = lambda self: self.mode is Mode.FAST
        assert call(Pair(Mode.FAST)) is True
        assert loads(dumps(Pair(Mode.FAST))[0]).mode is Mode.FAST

        cell = "class Cell:\\n    def step(self):\\n        return 1 / 0  # in a notebook\\n"
        linecache.cache["cell-7.py"] = len(cell), None, cell.splitlines(True), "cell-7.py"
        exec(compile(cell, "cell-7.py", "exec"))
        assert "1 / 0  # in a notebook" in call(Cell())

        import sys
        assert not {"torch", "numpy", "ssl"} & sys.modules.keys()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, timeout=120)


def test_unpicklable_part_is_named():
    lock = threading.Lock()

    class Slotted:
        __slots__ = ("held",)

    class Node:
        pass

    slotted, node = Slotted(), Node()
    slotted.held = node
    node.parent, node.table = slotted, collections.OrderedDict(a=[1, lock])
    assert unpicklable_part([1, node.table.keys]) is not None
    assert unpicklable_part({"a": [1, os.getpid]}) is None
    assert unpicklable_part(slotted, "x") == "x.held.table['a'][1] (a _thread.lock)"
    assert unpicklable_part(lambda: lock, "f") == "f.<closure variable lock> (a _thread.lock)"
    assert unpicklable_part(n for n in ()) == "a generator"


@pytest.mark.gpu
def test_cuda_tensor_arrives_on_the_cpu_unless_kept(monkeypatch):
    tensor = noise(300, 300).cuda().t()
    assert torch.equal(round_trip(tensor), tensor.cpu())
    monkeypatch.setattr("monarch.transport._arrays._keep_on_device", lambda: True)
    assert torch.equal(round_trip(tensor), tensor)
