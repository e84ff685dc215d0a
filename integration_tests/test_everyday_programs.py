"""Programs as people first write them: no main guard, a helper module, a REPL, a notebook."""

import os
import subprocess
import sys

import nbclient
import nbformat
import pytest
import torch

from monarch.actor import Actor, endpoint, this_host

GREETER = """\
from monarch.actor import Actor, current_rank, endpoint, this_host
GREETING = "hello"
class Greeter(Actor):
    @endpoint
    def greet(self):
        return f"{GREETING} {current_rank().rank}"
    @endpoint
    def divide(self, by):
        return 12345 / by

greeters = this_host().spawn_procs({"gpus": 2}).spawn("greeter", Greeter)
print(greeters.greet.call().get().values())
"""
GREETINGS = "['hello 0', 'hello 1']\n"


def test_a_script_without_a_main_guard_runs_once(run_script):
    done = run_script("print('top')\n" + GREETER)
    assert (done.stdout, done.stderr) == ("top\n" + GREETINGS, "")


def test_a_helper_beside_the_script_is_found_from_another_directory(run_script, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "late.py").write_text("ANSWER = 42")
    (tmp_path / "helper.py").write_text(
        "import os\n"
        "from monarch.actor import Actor, endpoint\n"
        "class Helper(Actor):\n"
        "    @endpoint\n"
        "    def ask(self):\n"
        "        import late\n"
        "        return late.ANSWER, os.path.basename(os.getcwd())\n"
    )
    script = """
        from helper import Helper
        from monarch.actor import this_host
        print(*this_host().spawn_procs().spawn("helper", Helper).ask.call_one().get())
    """
    assert run_script(script, cwd=tmp_path / "elsewhere").stdout == "42 elsewhere\n"


def test_classes_typed_into_a_repl_run_and_can_be_redefined(tmp_path, patience):
    typed = GREETER + GREETER.replace('f"{GREETING} ', 'f"again ')
    done = subprocess.run(
        [sys.executable, "-i", "-q"],
        input=typed,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=patience,
    )
    assert done.stdout == GREETINGS + "['again 0', 'again 1']\n", done.stderr


def test_classes_in_a_notebook_run_and_their_errors_show_the_cell(tmp_path, patience):
    cells = [
        GREETER,
        "print((await greeters.greet.call()).values())",
        "try:\n    await greeters.divide.call(0)\nexcept Exception as error:\n    print(error)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    # Unix sockets, because Jupyter picks TCP ports before it binds them.
    client = nbclient.NotebookClient(notebook, timeout=int(patience), startup_timeout=int(patience))
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "k")
    client.execute(cwd=str(tmp_path), cleanup_kc=True)
    first, second, third = (
        "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
        for cell in notebook.cells
    )
    assert first == second == GREETINGS
    assert "return 12345 / by" in third and "ZeroDivisionError" in third


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index * index, os.getpid()


class Worker(Actor):
    @endpoint
    def load(self):
        batches = list(torch.utils.data.DataLoader(Squares(), batch_size=2, num_workers=2))
        values, pids = (torch.cat(column).tolist() for column in zip(*batches, strict=True))
        return values, len(set(pids) - {os.getpid()})

    @endpoint
    def echo(self, value):
        return value


@pytest.fixture(scope="module")
def workers():
    return this_host().spawn_procs({"gpus": 2}).spawn("worker", Worker)


def test_a_dataloader_with_workers_runs_inside_an_endpoint(workers, patience):
    for _ in range(2):
        assert workers.load.call().get(patience).values() == [([i * i for i in range(8)], 2)] * 2


DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e4m3fn float8_e5m2"""
VIEWS = {
    "whole": lambda t: t,
    "0-d": lambda t: t[1, 2, 3, 4],
    "empty": lambda t: t[:, :0],
    "small": lambda t: t[0, 0, :2, :3],
    "transposed": lambda t: t.transpose(0, 3),
    "strided": lambda t: t[1:, ::2, :, 1::3],
    "expanded": lambda t: t[:1].expand(3, -1, -1, -1),
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "conjugate": lambda t: t.conj(),
}


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype_and_layout_makes_the_round_trip(workers, dtype, patience):
    values = (torch.arange(4 * 8 * 128 * 128) % 13).reshape(4, 8, 128, 128)
    whole = (values * (1 + 2j) if "complex" in dtype else values).to(getattr(torch, dtype))
    sent = {name: view(whole) for name, view in VIEWS.items()}
    for received in workers.echo.call(sent).get(patience).values():
        for name, tensor in sent.items():
            assert (received[name].dtype, received[name].shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(received[name].to(torch.cdouble), tensor.to(torch.cdouble)), name


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.nn.Parameter],
    ids=["coo", "csr", "parameter"],
)
def test_sparse_tensors_and_parameters_keep_their_kind(workers, make, patience):
    sent = make(torch.eye(5))
    received = workers.slice(gpus=0).echo.call_one(sent).get(patience)
    assert (type(received), received.requires_grad) == (type(sent), sent.requires_grad)
    torch.testing.assert_close(received, sent, rtol=0, atol=0)
