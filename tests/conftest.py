import gc
import json
import os
import tempfile

import pytest

import jaxql

# Tests and the processes they start share one compile cache, which lasts for this test run.
_cache = tempfile.TemporaryDirectory(prefix="jaxql-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["XDG_CACHE_HOME"] = _cache.name
jaxql.use_compile_cache()
gc.set_threshold(100_000)  # tracing makes many objects, and few cycles
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["MPLBACKEND"] = "agg"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Returns its output, parsed if it was given --json."""
    from jaxql.cli import main

    def run_cli(*args, status=0):
        capsys.readouterr()
        code = main(list(map(str, args)))
        out, err = capsys.readouterr()
        assert code == status, err
        if status:
            assert not out
            return err
        return json.loads(out) if "--json" in args else out

    return run_cli
