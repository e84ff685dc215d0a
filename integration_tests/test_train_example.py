import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from monarch.actor import this_host

EXAMPLE = Path(__file__).parent.parent / "docs/examples/train.py"
TEXT = "Déjà vu: the naïve fox jumps over the lazy dog.\n" * 8


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def test_two_procs_give_the_losses_of_one_process_on_the_whole_batch(example):
    text = example.default_text()[:20_000]
    result = example.train(this_host(), text, steps=12, batch=8, progress=False)

    with torch.random.fork_rng(devices=[]):
        alone = example.Learner(text, steps=12, batch=8, seed=0)
        expected = [alone.step() for _ in range(12)]
    assert result.losses == pytest.approx(expected, rel=1e-3)
    assert result.losses[-1] < result.losses[0]
    assert len(result.sample) == 300 and set(result.sample) <= set(text)


def test_the_script_trains_on_a_file_and_prints_a_sample(run_script, tmp_path):
    book = tmp_path / "my book.txt"
    book.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = ["--text", book, "--steps", 3, "--batch", 3]
    done = run_script(EXAMPLE.read_text(), *arguments, env={"PYTHONUTF8": "1"})
    assert f"Training on {len(TEXT)} characters" in done.stdout
    assert f"Sample:\n{TEXT[:16]}" in done.stdout
    assert "3/3" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_read_as_editors_save_it(example, tmp_path, encoding, newline):
    (tmp_path / "book").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert example.read_text(tmp_path / "book") == TEXT


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--text", "missing"], "cannot read missing: No such file"),
        (["--text", "."], "Is a directory"),
        (["--text", "short"], "too short: it has 5 characters"),
        (["--text", "binary"], "not a text file"),
        (["--steps", "0"], "at least 1"),
    ],
)
def test_bad_input_gets_a_message(example, arguments, phrase, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short").write_text("hello")
    Path("binary").write_bytes(bytes(range(256)))
    with pytest.raises(SystemExit, match="2"):
        example.main(arguments)
    assert phrase in capsys.readouterr().err
