"""The devices, cores and memory that this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil
from jax import Device

from jaxql.errors import JaxqlError
from jaxql.formatting import format_count
from jaxql.parsing import parse_choice

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
HOST_MEMORY_FRACTION = 0.8
DEFAULT_GPU_BYTES = 4 * 10**9  # for a device that reports no limit


def list_worker_devices(device: str | None = None) -> list[Device]:
    """Return the device of each worker: every local GPU once, or the CPU once for each core."""
    backend = None if device is None else parse_choice("device", device, ("cpu", "gpu"))
    try:
        devices = jax.local_devices(backend=backend)
    except RuntimeError:
        remedy = "; a GPU needs a driver and jaxql's cuda extra" if backend == "gpu" else ""
        raise JaxqlError(f"JAX found no {(backend or 'device').upper()}{remedy}") from None
    if devices[0].platform != "cpu":
        return devices
    return [devices[core % len(devices)] for core in range(max(count_cores(), len(devices)))]


def is_cpu_enabled() -> bool:
    """Whether JAX has its CPU backend, which `JAX_PLATFORMS=cuda` turns off."""
    platforms = jax.config.values["jax_platforms"]
    return not platforms or "cpu" in platforms.split(",")


def _read_cgroup_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each enclosing cgroup (v1 or v2) that sets them."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        innermost_group = Path(path.lstrip("/"))
        for group in (innermost_group, *innermost_group.parents):
            directory = CGROUP_ROOT / controllers / group
            with contextlib.suppress(OSError, ValueError):  # "max" means that there is no limit
                text = " ".join((directory / name).read_text() for name in file_names)
                if min(numbers := list(map(int, text.split()))) > 0:
                    yield numbers


def count_cores() -> int:
    """Return the cores that the CPU affinity and any cgroup quota allow."""
    quotas = [
        *_read_cgroup_limits("cpu", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    quota_cores = [math.ceil(quota / period) for quota, period in quotas]
    return min([os.process_cpu_count() or 1, *quota_cores])


def describe_devices(devices: list[Device]) -> str:
    if devices[0].platform == "cpu":
        return f"CPU, {format_count(len(devices), 'core')}"
    return f"{len(devices)} x {devices[0].device_kind}"


def get_host_memory() -> int:
    """Return the bytes that this process may use. Free memory would make widths irreproducible."""
    limits = [psutil.virtual_memory().total]
    for file_name in ("memory.max", "memory.limit_in_bytes"):
        limits += [numbers[0] for numbers in _read_cgroup_limits("memory", file_name)]
    for variable, count in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", count_cores())):
        if os.environ.get(variable, "").isdigit():
            limits.append(int(os.environ[variable]) * count * 2**20)
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(HOST_MEMORY_FRACTION * min(limit for limit in limits if limit > 0))


def get_device_memory(device: Device) -> int:
    """Return the bytes that one GPU may use. JAX's limit already excludes a quarter of the card."""
    return (device.memory_stats() or {}).get("bytes_limit", DEFAULT_GPU_BYTES)
