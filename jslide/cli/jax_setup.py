"""How the commands set JAX up. Importing this file imports no JAX."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from pathlib import Path

from jslide.io.cache import cache_folder, make_room
from jslide.scoring.hardware import has_nvidia_gpu

logger = logging.getLogger("jslide")

COMPILED_BYTES, COMPILED_ENTRIES = 1 << 30, 4096


def prepare_jax(cache: bool = True) -> None:
    """Call this before JAX starts. What the user's environment says is left as it is."""
    # A memory fraction is a request for that much up front.
    if not any(f"XLA_{client}_MEM_FRACTION" in os.environ for client in ("PYTHON_CLIENT", "CLIENT")):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"].lower() in ("false", "0"):
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"  # only a ceiling, by default 0.75
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # real errors still arrive as exceptions
    if cache and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _cache_compilations(cache_folder() / "jax")


def warn_if_gpu_unused() -> None:
    """Starts JAX. Says nothing to one who asked for the CPU, or hid the GPUs."""
    import jax

    asked = os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME") or ""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if has_nvidia_gpu() and not (asked.startswith("cpu") or hidden) and jax.default_backend() == "cpu":
        logger.warning(
            "This machine has an NVIDIA GPU, but JAX is running on the CPU. Install JAX with CUDA "
            '(pip install "jax[cuda12]"), or set JAX_PLATFORMS=cpu if this is meant.'
        )


def _cache_compilations(folder: Path) -> None:
    try:
        # JAX's own bound takes a lock, and lists the folder at each write.
        writable = make_room(folder, COMPILED_BYTES, COMPILED_ENTRIES) > 0 and os.access(folder, os.W_OK)
    except OSError:
        return
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0 if writable else 1e9,
        "jax_persistent_cache_min_entry_size_bytes": 0,
        "jax_persistent_cache_enable_xla_caches": "none",  # a failure to write those fails the compilation
    }
    for name, value in settings.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            if "jax" in sys.modules:  # it has read the environment already
                sys.modules["jax"].config.update(name, value)
    # JAX compiles again, and the user has nothing to fix.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
