"""Several processes, on one machine or many, that share a run directory.

Runs never communicate, so a process needs only its rank and the process count.
"""

import os
from typing import NamedTuple

from jaxql.errors import JaxqlError
from jaxql.parsing import parse_int

# The variables in which launchers give the rank and the process count. MPI comes first, because
# it starts the ranks inside a SLURM allocation. SLURM_NTASKS is not among them: `sbatch` sets it
# for a script that runs as one process, while only `srun` sets SLURM_STEP_NUM_TASKS.
LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
MAX_PROCESSES = 100_000


class ProcessRank(NamedTuple):
    """The default is the only process of a job."""

    process_id: int = 0
    process_count: int = 1


def get_process_rank(
    distributed: bool, num_processes: object = None, process_id: object = None
) -> ProcessRank:
    """Return the rank from the arguments or, if both are None, from the launcher's variables."""
    if num_processes is None and process_id is None:
        if not distributed:
            return ProcessRank()
        for rank_variable, count_variable in LAUNCHER_VARIABLES:
            if rank_variable in os.environ and count_variable in os.environ:
                process_id, num_processes = os.environ[rank_variable], os.environ[count_variable]
                break
    if not distributed:
        raise JaxqlError("--num-processes and --process-id need --distributed")
    if num_processes is None or process_id is None:
        raise JaxqlError(
            "--distributed needs --num-processes and --process-id, unless srun or mpirun starts it"
        )
    process_count = parse_int("--num-processes", num_processes, 1, MAX_PROCESSES)
    return ProcessRank(parse_int("--process-id", process_id, 0, process_count - 1), process_count)
