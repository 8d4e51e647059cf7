"""How every command reports and exits. It imports little, so as to be in charge of an early Ctrl-C."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from jslide.errors import InputError

logger = logging.getLogger("jslide")

_BAD_INPUT, _INTERRUPTED, _READER_LEFT = 2, 130, 141  # the last two as a shell reports SIGINT and SIGPIPE


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since a progress bar swaps the stream to keep messages above itself.
        if sys.stderr is not None:
            with contextlib.suppress(OSError):  # a lost log must not cost the run
                print(kind + record.getMessage(), file=sys.stderr, flush=True)


def lazy_main(module: str) -> Callable[..., None]:
    """The `main(argv=None)` of a command's body, which is imported only when it is called."""
    return lambda argv=None: importlib.import_module(module).main(argv)


def run_command(main: Callable[[], None]) -> NoReturn:
    """Runs `main` and exits. An error that the user can fix is one message and status 2."""
    if sys.stdout is sys.__stdout__ and isinstance(raw := getattr(sys.stdout, "buffer", None), io.RawIOBase):
        # Unbuffered, as under PYTHONUNBUFFERED, Python drops whatever a short write leaves over.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), line_buffering=True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    _quiet_orbax()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would report to its maker
    # Importing and tracing leave little garbage. This and the freeze below save a tenth of a small run.
    gc.set_threshold(100_000, 20, 100)
    # NumPy's threads run beside imports and tracing, and wait this long for the GIL after each call.
    sys.setswitchinterval(0.0005)
    status = 0
    try:
        if sys.stdout is None:
            raise InputError("standard output is closed, so results would be lost. Send it to /dev/null.")
        main()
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
    gc.freeze()
    sys.exit(status)


def _quiet_orbax() -> None:
    """When one write fails Orbax closes its event loop, and TensorStore prints a traceback for each other."""
    show = sys.unraisablehook

    def hook(error: sys.UnraisableHookArgs) -> None:
        if not (error.exc_type is RuntimeError and str(error.exc_value) == "Event loop is closed"):
            show(error)

    def is_news(record: logging.LogRecord) -> bool:
        """asyncio logs those that failed just before the loop closed."""
        return not all(mark in record.getMessage() for mark in ("never retrieved", ".orbax-checkpoint-tmp"))

    sys.unraisablehook = hook
    logging.getLogger("asyncio").addFilter(is_news)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # what matters is raised


def _is_interrupted_import(error: BaseException | None) -> bool:
    """A compiled module that Ctrl-C stops as it loads raises an error of its own."""
    while isinstance(error, ImportError | RuntimeError):
        error = error.__cause__ or error.__context__
    return isinstance(error, KeyboardInterrupt)


def _describe(error: Exception) -> str | None:
    """None for an error of the program's own, which keeps its traceback."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in ("jax", "flax", "optax"):
        return "this command needs JAX, and this install only predicts. Install jslide in full."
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
