"""Which version of the ops runs."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from jslide.errors import ConfigError

logger = logging.getLogger("jslide")

BACKENDS = ("auto", "xla", "pallas", "interpret")
_LEAST_CAPABILITY = 8.0  # Triton's

# For `jax.jit`. XLA otherwise tunes each product on a GPU as it compiles, which can take many seconds.
NO_TUNING = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}

# Part of `jax.jit`'s cache key, so that a function traced for one back end is never reused for another.
_override = jax.make_user_context("auto")


def use_backend(name: str) -> AbstractContextManager[Any]:
    """Chooses how ops run, within a `with` block and in this thread.

    Args:
        name: "xla"; "pallas", the GPU kernels; "interpret", the same kernels slowly on any device; or
            "auto", the kernels wherever they can run.

    Example:
        >>> with jslide.use_backend("xla"):
        ...     loss, update = head.loss(hidden, targets)
    """
    return _override(_checked(name, "the back end"))


def current_backend() -> str:
    """The choice of `use_backend`, else of $JSLIDE_BACKEND, else Pallas wherever it can run."""
    return _default_backend() if _override.value == "auto" else _override.value


def _is_recent_gpu() -> bool:
    device = jax.local_devices()[0]
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return is_nvidia and float(device.compute_capability) >= _LEAST_CAPABILITY


def supports_pallas() -> bool:
    return _is_recent_gpu() and _has_kernels(jax.local_devices()[0].device_kind)


@functools.cache
def _has_kernels(gpu: str) -> bool:
    """From JAX 0.11, Pallas looks a GPU up by its name, and refuses such as "GRID A100D-40C"."""
    try:
        getattr(importlib.import_module("jax.experimental.pallas.triton"), "get_gpu_info", lambda: None)()
    except ImportError:
        logger.info(f"JAX {jax.__version__} has no Triton back end, so the kernels cannot run.")
        return False
    except ValueError:
        logger.info(f"Pallas does not know the GPU {gpu!r}, so its kernels cannot run.")
        return False
    return True


def runnable(name: str) -> str:
    """`name`, unless this machine cannot run that back end."""
    if name == "pallas" and not supports_pallas():
        raise ConfigError(
            f"the pallas back end needs an NVIDIA GPU of compute capability {_LEAST_CAPABILITY} or more "
            "that Pallas knows by name, and a JAX that has Triton, "
            f"but JAX is running on {jax.local_devices()[0].device_kind}. Leave the back end on auto."
        )
    return name


def matmul_dtype() -> jnp.dtype:
    """What the operands of the large matrix products are rounded to. They always add up in float32."""
    return jnp.dtype(jnp.bfloat16 if _is_recent_gpu() or jax.default_backend() == "tpu" else jnp.float32)


@functools.cache
def _default_backend() -> str:
    name = _checked(os.environ.get("JSLIDE_BACKEND") or "auto", "JSLIDE_BACKEND")
    if name != "auto":
        return runnable(name)
    return "pallas" if supports_pallas() else "xla"


def _checked(name: str, what: str) -> str:
    if name not in BACKENDS:
        raise ConfigError(f"{what} must be one of {', '.join(BACKENDS)}; got {name!r}.")
    return name
