"""How every command reports, exits and sets JAX up. Importing this file imports no JAX."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import glob
import io
import logging
import os
import re
import shutil
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from jslide.data.cache import SPARE_BYTES, cache_folder, keep_newest
from jslide.errors import InputError

logger = logging.getLogger("jslide")

COMPILED_BYTES = 1 << 30
COMPILED_ENTRIES = 4096
_BAD_INPUT, _INTERRUPTED, _READER_LEFT = 2, 130, 141  # the last two as a shell reports SIGINT and SIGPIPE
_UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '([^']*)'")


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since a progress bar swaps the stream to keep messages above itself.
        if sys.stderr is not None:
            with contextlib.suppress(OSError):  # a lost log must not cost the run
                print(kind + record.getMessage(), file=sys.stderr, flush=True)


def run_command(main: Callable[[], None], skip_teardown: bool = False) -> NoReturn:
    """Run `main` and exit. A fault that the user can mend is one message and status 2.

    With `skip_teardown`, a success leaves it to the system to free memory and devices, which is quicker.
    Threads are still waited for, and the exit handlers of what `main` imported still run.
    """
    succeeded = False
    if skip_teardown:
        atexit.register(lambda: _exit_now() if succeeded else None)  # the first registered runs last
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    # Threads hand the interpreter's lock back and forth around NumPy calls, and by default wait 5 ms for it.
    sys.setswitchinterval(2e-4)
    gc.set_threshold(50_000)  # importing and tracing make many objects, and few of them are garbage
    status = 0
    try:
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # as the package left it for the imports
            signal.signal(signal.SIGINT, signal.default_int_handler)
        main()
        if sys.stdout is not None:
            sys.stdout.flush()
    except BrokenPipeError:
        status = _READER_LEFT
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Exception as error:
        if _is_interrupted_import(error):
            status = _INTERRUPTED
        elif (message := _describe(error)) is None:
            raise
        else:
            logger.error(message)
            status = _BAD_INPUT
    _drop_unwritable_output()
    succeeded = status == 0
    sys.exit(status)


def _is_interrupted_import(error: BaseException | None) -> bool:
    """A compiled module that Ctrl-C stops as it loads raises an error of its own."""
    while isinstance(error, ImportError | RuntimeError):
        error = error.__cause__ or error.__context__
    return isinstance(error, KeyboardInterrupt)


def _exit_now() -> None:
    _drop_unwritable_output()
    os._exit(0)


def keep_freed_memory() -> None:
    """Has glibc reuse NumPy's temporary arrays, whose pages it would give back and then fault in again."""
    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        with contextlib.suppress(OSError, AttributeError):  # another C library
            set_option = ctypes.CDLL(None).mallopt
            set_option(-1, 128 << 20)  # M_TRIM_THRESHOLD
            set_option(-3, 32 << 20)  # M_MMAP_THRESHOLD


def prepare_jax(cache: bool = True) -> None:
    """Call this before JAX starts. What the user's environment says is left as it is."""
    # A memory fraction is a request for that much up front.
    if not any(f"XLA_{client}_MEM_FRACTION" in os.environ for client in ("PYTHON_CLIENT", "CLIENT")):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"].lower() in ("false", "0"):
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"  # only a ceiling, by default 0.75
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # real faults still arrive as exceptions
    if cache and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _cache_compilations(cache_folder() / "jax")


def warn_if_gpu_unused() -> None:
    """Starts JAX. Says nothing to one who asked for the CPU, or hid the cards."""
    import jax

    asked = os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME") or ""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if _has_nvidia_card() and not (asked.startswith("cpu") or hidden):
        logging.getLogger("jax._src.xla_bridge").addFilter(_is_other_news)
        if jax.default_backend() == "cpu":
            logger.warning(
                "This machine has an NVIDIA card, but JAX is running on the CPU. Install JAX with CUDA "
                '(pip install "jax[cuda12]"), or set JAX_PLATFORMS=cpu if this is meant.'
            )


def _is_other_news(record: logging.LogRecord) -> bool:
    return "NVIDIA GPU may be present" not in record.getMessage()


def _has_nvidia_card() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*")) or os.path.exists("/usr/lib/wsl/lib/libcuda.so.1")


def _describe(error: Exception) -> str | None:
    """None for a fault of the program's own, which keeps its traceback."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        place = "" if error.filename is None else f"{error.filename}: "
        return f"{place}{error.strerror}." if error.strerror else str(error)
    if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
        cause = str(error).partition("\n")[0] or "on the host"
        return f"out of memory ({cause}). Free some, or use a smaller model or more devices."
    return None


def _drop_unwritable_output() -> None:
    """Otherwise the interpreter tries it again as it exits, and complains."""
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream is not None:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _cache_compilations(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since entries are machine code
        _prune(folder)
        writable = os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > SPARE_BYTES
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
    _mend_on_warning(folder)


def _prune(folder: Path) -> None:
    """Remove the least recently used. JAX's own bound takes a lock, and lists the folder at each write."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another run may be pruning too
            status = entry.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, Path(entry)))
    keep_newest(entries, COMPILED_BYTES, COMPILED_ENTRIES)


def _mend_on_warning(folder: Path) -> None:
    """JAX warns of a half-written entry and compiles again, but never replaces the entry."""
    show = warnings.showwarning

    def handle(message: Warning | str, *details: Any, **more: Any) -> None:
        if found := _UNREADABLE_ENTRY.match(str(message)):
            with contextlib.suppress(OSError):
                for path in folder.glob(f"{glob.escape(found[1])}-*"):
                    path.unlink(missing_ok=True)
        elif not str(message).startswith("Error writing persistent compilation cache"):
            show(message, *details, **more)

    warnings.showwarning = handle
