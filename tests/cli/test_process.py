"""Process-wide behaviour of the command line: imports, exit and the compile cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import spawn_cli, wait_for_success

from jaxql.cli import COMMANDS

LAZY_IMPORT_SCRIPT = f"""
import contextlib, sys
import jaxql
from jaxql.cli import main
assert main(["--help"]) == 0 and "jax" not in sys.modules
import jax
initial_config = dict(jax.config.values)
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert main(["train", "dqn", "--env", "CartPole-v1", "--gamma", "7"]) == 2
assert not {{"gymnax", "matplotlib"}} & sys.modules.keys()
assert not jax._src.xla_bridge.backends_are_initialized()
assert initial_config.items() <= jax.config.values.items()
"""
# Nothing closes `log`, so only a normal interpreter shutdown flushes it.
EXIT_HANDLER_MODULE = """
import atexit, jaxql
log = open("log", "w")
log.write("a")
atexit.register(log.write, "b")
make_env = jaxql.envs.Grid
"""


def run_coins_process(**variables):
    """Run a command that compiles one program, with its cache in the working directory."""
    env = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    env |= {"XDG_CACHE_HOME": os.getcwd(), **variables}
    return wait_for_success(spawn_cli("coins", 1, 2, "--amount", 5, env=env))


def list_cache_entries():
    return list(Path("jaxql").glob("*/*"))


def test_help_avoids_heavy_imports_and_global_state():
    command = [sys.executable, "-c", LAZY_IMPORT_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("usage:") == 1 + len(COMMANDS)


@pytest.mark.slow
def test_exit_runs_user_handlers_and_flushes_files():
    Path("custom.py").write_text(EXIT_HANDLER_MODULE)
    flags = "--env", "custom:make_env", "--seeds", 2, "--width", 2, "--steps", 300
    wait_for_success(spawn_cli("train", "tabular", *flags))
    assert Path("log").read_text() == "ab"


@pytest.mark.slow
def test_compile_cache_entry_is_reused_by_second_process():
    expected_output = run_coins_process()
    (entry,) = list_cache_entries()
    inode = entry.stat().st_ino
    os.utime(entry, (0, 0))
    assert run_coins_process() == expected_output
    assert list_cache_entries() == [entry]
    assert entry.stat().st_mtime > 0  # reading an entry updates its modification time
    assert entry.stat().st_ino == inode  # whereas compiling again would replace the file


@pytest.mark.slow
def test_corrupt_compile_cache_entry_is_replaced_silently():
    expected_output = run_coins_process(JAX_ENABLE_X64="1")
    (entry,) = list_cache_entries()
    entry.write_bytes(b"corrupt")
    assert run_coins_process(JAX_ENABLE_X64="1") == expected_output
    assert entry.read_bytes() != b"corrupt"
