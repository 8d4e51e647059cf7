"""Whether JAX is worth starting, and whether it is safe to use. Finding out does not start it."""

from __future__ import annotations

import glob
import importlib.util
import os
import sys

from jslide.errors import ConfigError

_started_in: list[int] = []  # the process in which jslide first used JAX


def has_nvidia_gpu() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*")) or os.path.exists("/usr/lib/wsl/lib/libcuda.so.1")


def has_accelerator() -> bool:
    """Whether JAX would run on anything but the CPU."""
    configured = getattr(getattr(sys.modules.get("jax"), "config", None), "jax_platforms", None)
    if asked := configured or os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME"):
        return not asked.startswith("cpu")
    is_visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    has_gpu = (is_visible and has_nvidia_gpu()) or os.path.exists("/dev/kfd")  # the second is AMD's
    return importlib.util.find_spec("jax_plugins" if has_gpu else "libtpu") is not None


def note_jax_started() -> None:
    """Call it before any use of JAX. A fork copies none of its threads, so a call would wait for ever."""
    if not importlib.util.find_spec("jax"):
        raise ConfigError("this model, or this search, needs JAX. Install jslide in full.")
    _started_in[:] = _started_in or [os.getpid()]
    if _started_in != [os.getpid()]:
        raise ConfigError(
            "this model needs JAX, which cannot run in a process that was forked after JAX had started. "
            "Make the first prediction, or call warm_up(), after the fork; or start workers with 'spawn'."
        )
