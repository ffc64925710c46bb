"""Dividing the runs of an experiment into batches, and choosing their devices."""

import dataclasses
import math

import jax
import numpy as np
from jax import Device

from jaxql.errors import JaxqlError
from jaxql.experiment.config import Experiment
from jaxql.parsing import MAX_COUNT, normalize_name
from jaxql.runner import hardware, memory
from jaxql.runner.program import Program, RunInputs
from jaxql.storage.schema import Arrays, unflatten_params
from jaxql.xla.trees import StaticTree, partition_tree

# A GPU takes about as long for one table as for thousands. This is the estimated count for each
# CPU core at which it breaks even, from the kernels that it launches for a step.
MIN_GPU_TABLES_PER_CORE = 512


@dataclasses.dataclass(frozen=True)
class Batch:
    """Runs that share one `vmap`. If there are fewer than `width`, the last one is repeated."""

    index: int
    program: Program
    width: int
    runs: np.ndarray

    def pad_rows[T](self, tree: T) -> T:
        """Repeat the last row of each array in `tree`, up to `width` rows."""
        rows = np.minimum(np.arange(self.width), len(self.runs) - 1)
        return jax.tree.map(lambda array: array[rows], tree)

    def fetch_rows[T](self, tree: T) -> T:
        """Copy `tree` to the host, without the padding. A view would prevent buffer donation."""
        return jax.tree.map(lambda array: np.array(array)[: len(self.runs)], tree)


def _choose_devices(experiment: Experiment, device: str | None, process_count: int) -> list[Device]:
    run = experiment.build_run(0)
    if run.task.dynamics.is_on_host:
        if normalize_name(device) == "gpu":
            raise JaxqlError(f"{experiment.env} runs on the host, so it trains on the CPU")
        return hardware.list_worker_devices(device or "cpu")
    if device is None and run.agent.is_tabular and hardware.is_cpu_enabled():
        core_count = hardware.count_cores() * process_count
        if experiment.num_runs < MIN_GPU_TABLES_PER_CORE * core_count:
            device = "cpu"
    return hardware.list_worker_devices(device)


class Plan:
    """Everything that is decided before compilation.

    Attributes:
        devices: the device of each worker.
        widths: the batch width of each program.
        batches: every batch of the experiment, including those of other processes.
    """

    def __init__(
        self,
        experiment: Experiment,
        device: str | None = None,
        *,
        saved_widths: list[int] | None = None,
        process_count: int = 1,
        initial_params: list[Arrays] | None = None,
    ) -> None:
        """`saved_widths` belong to a job that has begun. `initial_params` are by variant."""
        self.experiment, self.initial_params = experiment, initial_params
        self.is_on_host = experiment.build_run(0).task.dynamics.is_on_host
        self.devices = _choose_devices(experiment, device, process_count)
        self.platform = self.devices[0].platform
        self._seeds = np.array(experiment.seeds, np.uint32)
        self._floats_by_variant: list[tuple] = []
        self.batches: list[Batch] = []
        self.widths: list[int] = []

        runs_by_program = self._group_runs()
        run_counts = {program: len(runs) for program, runs in runs_by_program.items()}
        host_bytes = memory.get_available_host_memory(run_counts)
        for index, (program, runs) in enumerate(runs_by_program.items()):
            saved_width = saved_widths[min(index, len(saved_widths) - 1)] if saved_widths else None
            run_count = math.ceil(len(runs) / process_count)
            width, worker_count = memory.choose_batch_size(
                program, run_count, self.devices, host_bytes, saved_width
            )
            self.devices = self.devices[:worker_count]
            self.widths.append(width)
            for start in range(0, len(runs), width):
                batch_runs = runs[start : start + width]
                self.batches.append(Batch(len(self.batches), program, width, batch_runs))

    def _group_runs(self) -> dict[Program, np.ndarray]:
        """Create one program for each set of variants that differ only in floats."""
        variant_groups: dict[StaticTree, list[int]] = {}
        for variant in range(len(self.experiment.variants)):
            static_run, floats = partition_tree(self.experiment.build_run(variant))
            self._floats_by_variant.append(floats)
            variant_groups.setdefault(static_run, []).append(variant)
        runs_by_program, seed_count = {}, len(self._seeds)
        for variants in variant_groups.values():
            run = self.experiment.build_run(variants[0])
            program = Program(run, self.experiment, self.platform)
            if program.round_count + program.round_offset >= 2**31:
                raise JaxqlError(f"a run and its warm starts take at most {MAX_COUNT:,} steps")
            if self.initial_params:  # reject mismatched parameters before anything is written
                for variant in variants:
                    params = self.initial_params[variant]
                    unflatten_params(program.state_shapes.params, params, (seed_count,))
            runs = np.array(variants)[:, None] * seed_count + np.arange(seed_count)
            runs_by_program[program] = runs.ravel()
        return runs_by_program

    def _locate_rows(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the variant and the seed index of each row of `batch`."""
        return np.divmod(batch.pad_rows(batch.runs), len(self._seeds))

    def stack_inputs(self, batch: Batch) -> RunInputs:
        variants, seed_indices = self._locate_rows(batch)
        float_columns = zip(*(self._floats_by_variant[x] for x in variants), strict=True)
        return RunInputs(tuple(map(np.array, float_columns)), self._seeds[seed_indices])

    def stack_initial_params(self, batch: Batch) -> object:
        """Return the rows of `initial_params` for `batch`, as the agent's pytree."""
        assert self.initial_params is not None
        variants, seed_indices = self._locate_rows(batch)
        rows = [(self.initial_params[x], y) for x, y in zip(variants, seed_indices, strict=True)]
        arrays = {
            key: np.stack([params[key][seed_index] for params, seed_index in rows])
            for key in self.initial_params[variants[0]]
        }
        return unflatten_params(batch.program.state_shapes.params, arrays, (batch.width,))
