import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from truestep.verify.core import outputs
from truestep.verify.core.errors import CannotRun


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fill_up(path, text, **_):
        path.write_bytes(text[:2].encode())
        raise OSError(28, "No space left on device")

    outputs.write(tmp_path / "run.json", "earlier")
    monkeypatch.setattr(Path, "write_text", fill_up)
    with pytest.raises(CannotRun, match=r"run\.json: No space left"):
        outputs.write(tmp_path / "run.json", "later")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run.json", "earlier")]


def test_one_file_that_cannot_be_written_does_not_lose_the_others(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CannotRun, match="in the way"):
        outputs.write_all({tmp_path / "file" / "first": lambda: "1", tmp_path / "second": lambda: "2"})
    assert (tmp_path / "second").read_text() == "2"


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    outputs.write(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "text"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    outputs.check_writable(pipe)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(pipe.read_text)
        outputs.write(pipe, "text")
        assert read.result(timeout=60) == "text"
    assert pipe.is_fifo()
