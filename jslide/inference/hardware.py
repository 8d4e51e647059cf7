"""Whether JAX is worth starting, and whether it is safe to use. Finding out does not start it."""

from __future__ import annotations

import glob
import importlib.util
import os
import sys

from jslide.errors import ConfigError

_was_running = _is_forked = False


def has_nvidia_card() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*")) or os.path.exists("/usr/lib/wsl/lib/libcuda.so.1")


def has_accelerator() -> bool:
    """Whether JAX would run on anything but the CPU."""
    if asked := os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME"):
        return not asked.startswith("cpu")
    if _is_running():
        return sys.modules["jax"].default_backend() != "cpu"
    is_visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    has_card = (is_visible and has_nvidia_card()) or os.path.exists("/dev/kfd")  # the second is AMD's
    return importlib.util.find_spec("jax_plugins" if has_card else "libtpu") is not None


def check_not_forked() -> None:
    """A fork copies none of JAX's threads, so a call would wait for them for ever."""
    if _is_forked:
        raise ConfigError(
            "this model needs JAX, which cannot run in a process that was forked after JAX had started. "
            "Make the first prediction, or call warm_up(), after the fork; or start workers with 'spawn'."
        )


def _is_running() -> bool:
    """JAX has no public way to ask without starting it."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def _before_fork() -> None:
    global _was_running
    _was_running = _is_running()


def _in_child() -> None:
    global _is_forked
    _is_forked = _was_running


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
