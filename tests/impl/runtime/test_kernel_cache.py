import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from truestep.impl.errors import KernelUnavailable
from truestep.impl.runtime import kernel_cache, triton_runtime

STEP = """
import torch
from truestep.impl import optim
weight = torch.ones(100)
weight.grad = torch.ones(100)
optim.SGD([weight], lr=0.25, fused=True).step()
assert weight.sum() == 75
"""
AS_A_USER = """
import ctypes, os, pathlib
from truestep.impl.runtime import kernel_cache
if os.geteuid() == 0:  # Root ignores modes, until it gives up its capabilities.
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
assert kernel_cache.fetch(pathlib.Path("cache").absolute(), ["key"], lambda: b"ours").read_bytes() == b"ours"
"""


def never():
    raise AssertionError("the kernel was built again")


def test_a_kernel_is_built_once_for_each_key(tmp_path):
    first = kernel_cache.fetch(tmp_path, ["a", "bc"], lambda: b"first")
    second = kernel_cache.fetch(tmp_path, ["ab", "c"], lambda: b"second")
    assert kernel_cache.fetch(tmp_path, ["a", "bc"], never) == first
    assert (first.read_bytes(), second.read_bytes()) == (b"first", b"second")


def _entry_becomes_a_file(path, other):
    shutil.rmtree(path.parent)
    path.parent.write_bytes(b"")


def _file_becomes_a_folder(path, other):
    path.unlink()
    (path / "inside").mkdir(parents=True)


def _another_kernel_moves_in(path, other):
    path.unlink()
    shutil.copy(other, path.parent)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(b"ker"),
        lambda path, other: path.write_bytes(b"kernal"),
        lambda path, other: path.unlink(),
        _entry_becomes_a_file,
        _file_becomes_a_folder,
        _another_kernel_moves_in,
    ],
)
@pytest.mark.filterwarnings("error")
def test_damage_is_mended_for_good(tmp_path, damage):
    other = kernel_cache.fetch(tmp_path, ["other"], lambda: b"other")
    damage(kernel_cache.fetch(tmp_path, ["key"], lambda: b"kernel"), other)
    assert kernel_cache.fetch(tmp_path, ["key"], lambda: b"kernel").read_bytes() == b"kernel"
    assert kernel_cache.fetch(tmp_path, ["key"], never).read_bytes() == b"kernel"


def test_a_cache_that_cannot_be_written_warns_and_still_serves(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="TRUESTEP_CACHE_DIR"):
        path = kernel_cache.fetch(tmp_path / "file" / "cache", ["key"], lambda: b"kernel")
    assert path.read_bytes() == b"kernel"


@pytest.mark.parametrize("closed", ["cache", "cache/*", "cache/*/*"])
def test_a_cache_of_another_user_still_serves(closed, forked, tmp_path):
    kernel_cache.fetch(tmp_path / "cache", ["key"], lambda: b"theirs")
    (script := tmp_path / "fetch.py").write_text(AS_A_USER)
    (path,) = tmp_path.glob(closed)
    path.chmod(0)
    try:
        assert forked(script, []) == [0]
    finally:
        path.chmod(0o700)


def test_a_triton_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    source = f"def {triton_runtime.KERNEL}(table):\n    pass\n"
    with pytest.raises(KernelUnavailable, match="set TRITON_CACHE_DIR"):
        triton_runtime.compile_for(source, {"table": "*i64"}, 90)


def test_many_writers_of_one_key_each_get_a_whole_file(tmp_path):
    def fetch(writer):
        return kernel_cache.fetch(tmp_path, [str(writer // 8)], lambda: bytes(200_000)).read_bytes()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(fetch, range(160))) == {bytes(200_000)}


def test_two_processes_fill_a_cache_at_once_and_then_mend_it_at_once(forked, tmp_path, monkeypatch):
    cache = tmp_path / "a cache; with $odd 'characters'"
    monkeypatch.setenv(kernel_cache.VARIABLE, str(cache))
    (script := tmp_path / "step.py").write_text(STEP)
    for _ in range(2):
        assert forked(script, [], []) == [0, 0]
        libraries = list(cache.rglob("*.so"))
        assert libraries
        for library in libraries:  # Loading half a library would crash the process.
            library.write_bytes(library.read_bytes()[:5000])
