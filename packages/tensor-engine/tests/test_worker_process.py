"""A worker's log format and its choice of GPU."""

import logging
import re
import sys

import pytest

from monarch.tensor_engine._worker.environment import visible_device
from monarch.tensor_engine._worker.logs import initialize_logging

PREFIX = r"\d{4} \d\d:\d\d:\d\d\.\d{6} test_worker_process\.py:\d+\]"


@pytest.fixture
def root(monkeypatch):
    logger = logging.getLogger()
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    level = logger.level
    yield logger
    logger.setLevel(level)
    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler) and handler.baseFilename.endswith(".log"):
            handler.close()


def test_every_line_has_the_prefix(root, capsys, monkeypatch):
    monkeypatch.setenv("TORCH_MONARCH_LOG_LEVEL", "debug")
    initialize_logging("first")
    initialize_logging("w")
    root.debug("one\ntwo")
    try:
        exec(compile("1 / 0", "a, b.py", "exec"))
    except ZeroDivisionError:
        root.exception("oops")
    lines = capsys.readouterr().err.splitlines()
    assert re.fullmatch(f"V{PREFIX} w: one", lines[0])
    assert re.fullmatch(f"V{PREFIX} w: two", lines[1])
    assert all(re.match(f"E{PREFIX} w: ", line) for line in lines[2:])
    assert any("File a, b.py:1" in line for line in lines)


@pytest.mark.parametrize(("name", "file"), [("a/b", "a_b.log"), (None, "logfile.log")])
def test_log_folder_takes_the_log_and_uncaught_errors(root, tmp_path, monkeypatch, name, file):
    monkeypatch.setenv("TORCH_MONARCH_LOG_FOLDER", str(tmp_path / "logs"))
    initialize_logging(name)
    root.debug("hidden")
    sys.excepthook(KeyError, KeyError("gone"), None)
    text = (tmp_path / "logs" / file).read_text()
    assert "KeyError: 'gone'" in text
    assert "hidden" not in text


def test_unknown_level_names_the_variable(root, monkeypatch):
    monkeypatch.setenv("TORCH_MONARCH_LOG_LEVEL", "loud")
    with pytest.raises(ValueError, match="TORCH_MONARCH_LOG_LEVEL is 'loud'"):
        initialize_logging()


@pytest.mark.parametrize(
    ("inherited", "expected"), [(None, "1"), ("4, 6", "6"), ("GPU-abc", "GPU-abc"), ("", "")]
)
def test_second_rank_picks_among_the_inherited_devices(inherited, expected):
    assert visible_device(inherited, 1) == expected
