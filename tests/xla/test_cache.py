import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxql
from jaxql.xla import cache, compilation
from jaxql.xla.compilation import compile_and_call, disable_cache


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    """Replace the test session's memory and disk caches with empty ones."""
    monkeypatch.setattr(compilation, "_memory_cache", {})
    monkeypatch.setattr(cache, "_cache_directory", None)
    jaxql.use_compile_cache(folder=tmp_path)
    (directory,) = (tmp_path / "jaxql").iterdir()
    return directory


@pytest.fixture
def compilations(monkeypatch):
    """A list that gains one item for each ahead-of-time compilation."""
    calls, original_compile = [], jax.stages.Lowered.compile

    def record_compilation(lowered, *args, **kwargs):
        calls.append(lowered)
        return original_compile(lowered, *args, **kwargs)

    monkeypatch.setattr(jax.stages.Lowered, "compile", record_compilation)
    return calls


def assert_multiplies(factor):
    actual = compile_and_call(lambda x: x * factor, np.arange(3, dtype=np.int32))
    assert actual.tolist() == [0, factor, 2 * factor]


def assert_multiplies_without_memory_cache(factor):
    compilation._memory_cache.clear()
    assert_multiplies(factor)


def test_memory_hit_skips_compilation(cache_directory, compilations):
    assert_multiplies(2)
    shutil.rmtree(cache_directory)
    assert_multiplies(2)
    assert len(compilations) == 1


def test_disk_hit_skips_compilation(compilations):
    for factor in (2, 3, 2, 3):
        assert_multiplies_without_memory_cache(factor)
    assert len(compilations) == 2


@pytest.mark.slow
def test_disk_hit_skips_compilation_in_another_process(tmp_path):
    assert_multiplies(2)
    script = """
import sys, jax, numpy, jaxql
from jaxql.xla.compilation import compile_and_call

jaxql.use_compile_cache(sys.argv[1])
del jax.stages.Lowered.compile
print(compile_and_call(lambda x: x * 2, numpy.arange(3, dtype="int32")))
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.strip() == "[0 2 4]"


def test_disable_cache_forces_compilation(compilations):
    assert_multiplies(2)
    with disable_cache():
        assert_multiplies(2)
    assert len(compilations) == 2


def test_opaque_program_is_never_cached(cache_directory, compilations):
    for factor in (2, 3):

        def multiply_on_host(x, factor=factor):
            return jax.pure_callback(lambda x: x * factor, jax.ShapeDtypeStruct((), np.int32), x)

        assert compile_and_call(multiply_on_host, np.int32(1)) == factor
    assert len(compilations) == 2
    assert not compilation._memory_cache
    assert not list(cache_directory.iterdir())


@pytest.mark.parametrize(
    "corrupt_contents",
    [
        pytest.param(lambda contents: b"", id="empty"),
        pytest.param(lambda contents: contents[:-10], id="truncated"),
        pytest.param(lambda contents: contents[:-1] + bytes([contents[-1] ^ 1]), id="bit_flip"),
    ],
)
def test_corrupt_entry_is_replaced(corrupt_contents, cache_directory, compilations):
    assert_multiplies(2)
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(corrupt_contents(entry.read_bytes()))
    assert_multiplies_without_memory_cache(2)
    assert len(compilations) == 2
    assert_multiplies_without_memory_cache(2)
    assert len(compilations) == 2


def test_concurrent_writers_never_expose_partial_entry(cache_directory):
    payloads = [bytes([index]) * 100_000 * (index + 1) for index in range(4)]

    def count_valid_reads(payload):
        valid_count = 0
        for _ in range(50):
            cache.write_entry("key", payload)
            if cache.read_entry("key") in payloads:
                valid_count += 1
        return valid_count

    with ThreadPoolExecutor(len(payloads)) as executor:
        assert list(executor.map(count_valid_reads, payloads)) == [50] * len(payloads)
    assert os.listdir(cache_directory) == ["key"]


def raise_read_only_error(*args, **kwargs):
    raise OSError(errno.EROFS, "Read-only file system")


def test_read_only_directory_serves_existing_entries(cache_directory, compilations, monkeypatch):
    assert_multiplies(2)
    with monkeypatch.context() as patch:  # file permissions would not restrict the root user
        patch.setattr(os, "open", raise_read_only_error)
        patch.setattr(os, "utime", raise_read_only_error)
        assert_multiplies_without_memory_cache(2)
        assert len(compilations) == 1
        assert_multiplies(3)
    assert len(os.listdir(cache_directory)) == 1


def test_failed_write_leaves_no_temporary_file(cache_directory, monkeypatch):
    monkeypatch.setattr(os, "replace", raise_read_only_error)
    cache.write_entry("key", b"payload")
    assert os.listdir(cache_directory) == []


def test_deleted_directory_causes_recompilation(cache_directory, compilations):
    assert_multiplies(2)
    shutil.rmtree(cache_directory)
    assert_multiplies_without_memory_cache(2)
    assert len(compilations) == 2


def test_uncreatable_directory_leaves_cache_disabled(monkeypatch):
    monkeypatch.setattr(cache, "_cache_directory", None)
    Path("regular_file").touch()
    jaxql.use_compile_cache("regular_file")
    assert not cache.is_enabled()
    assert_multiplies(2)


def test_disk_cache_evicts_least_recently_used(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 3500)
    for timestamp, key in enumerate("abc"):
        cache.write_entry(key, bytes(1000))
        os.utime(cache_directory / key, (timestamp, timestamp))
    assert cache.read_entry("a") == bytes(1000)
    cache.write_entry("d", bytes(1000))
    assert sorted(os.listdir(cache_directory)) == ["a", "c", "d"]


def test_memory_cache_evicts_least_recently_used(compilations, monkeypatch):
    monkeypatch.setattr(cache, "_cache_directory", None)
    monkeypatch.setattr(compilation, "MAX_PROGRAMS_IN_MEMORY", 2)
    for factor in (2, 3, 2, 4, 2):
        assert_multiplies(factor)
    assert len(compilations) == 3
    assert_multiplies(3)
    assert len(compilations) == 4
