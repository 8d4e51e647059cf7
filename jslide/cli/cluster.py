"""Joins the other processes of a run, before anything slow can make one of them late."""

from __future__ import annotations

import logging
import os

from jslide.errors import ConfigError

logger = logging.getLogger("jslide")

_WAIT_SECONDS = 1800
_TASKS_A_HOST = ("SLURM_STEP_TASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MOST_GPUS = 64  # ids past a host's last are ignored


def join_processes(coordinator: str | None, count: int | None, index: int | None) -> bool:
    """Whether this process is the one that writes the run's records."""
    if not coordinator:
        return True
    import jax

    # JAX would otherwise take SIGTERM for itself, and no checkpoint would be saved.
    jax.config.update("jax_enable_preemption_service", False)
    place = "the cluster's first process" if coordinator == "auto" else coordinator
    logger.info(
        f"Waiting up to {_WAIT_SECONDS // 60} minutes for {count or 'the'} processes to meet at {place}."
    )
    gpus = (
        list(range(_MOST_GPUS)) if _is_alone_on_host() and "JAX_LOCAL_DEVICE_IDS" not in os.environ else None
    )
    try:
        address = None if coordinator == "auto" else coordinator
        jax.distributed.initialize(address, count, index, gpus, initialization_timeout=_WAIT_SECONDS)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"cannot join the other processes ({error}). Check --coordinator.") from None
    if jax.process_index():
        logger.setLevel(logging.ERROR)
    return jax.process_index() == 0


def _is_alone_on_host() -> bool:
    """Under Slurm or Open MPI, JAX gives each process one GPU, even if it is its host's only one."""
    counts = next((os.environ[name] for name in _TASKS_A_HOST if name in os.environ), "")  # such as 1(x4),1
    return all(part.partition("(")[0] == "1" for part in counts.split(","))
