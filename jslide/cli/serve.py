"""The serve command. NumPy and the server are imported only once their environment is set."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import ipaddress
import logging
import os
import tempfile

from jslide.errors import ConfigError, check_count

logger = logging.getLogger("jslide.server")

_PACKAGES = ("fastapi", "uvicorn", "prometheus_client")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="jslide serve",
        description="Answer HTTP requests with a saved model: POST /predict, and Annif's API under /v1. A "
        "new model in the folder is picked up. If $JSLIDE_TOKEN is set, requests need it as a bearer token.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL_DIR", help="the --out folder of a training run")
    add("--host", default="127.0.0.1", help="the address to listen on (default 127.0.0.1, the loopback)")
    add("--port", type=int, default=8000, help="0 for any that is free (default 8000)")
    add("--workers", type=int, default=1, metavar="N", help="processes, up to one a core (default 1)")
    arguments = parser.parse_args(argv)
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        raise ConfigError(f"serving needs {', '.join(missing)}. Install with: pip install 'jslide[serve]'")
    token = os.environ.get("JSLIDE_TOKEN")
    if token is not None and token.split() != [token]:
        raise ConfigError("$JSLIDE_TOKEN is empty or has blanks. Set it to one word, or unset it.")
    with contextlib.ExitStack() as stack:
        if check_count("--workers", arguments.workers) > 1:
            if not hasattr(os, "fork"):
                raise ConfigError("several workers need fork, which this system lacks. Use --workers 1.")
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a core for each worker
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
            counts = stack.enter_context(tempfile.TemporaryDirectory(prefix="jslide-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = counts
        _serve(arguments, token)


def _serve(arguments: argparse.Namespace, token: str | None) -> None:
    from jslide.cli.jax_setup import prepare_jax
    from jslide.model.runtime import scores_in_jax
    from jslide.server.folder import ModelFolder
    from jslide.server.workers import listen, supervise, work

    if scores_in_jax(1, "auto"):
        if arguments.workers > 1:
            raise ConfigError(
                "the model would run in JAX here, which workers cannot share. Use --workers 1, or serve on "
                "the CPU with JAX_PLATFORMS=cpu."
            )
        prepare_jax()
    # Python's own thresholds: a refused request's traceback holds its body until the next collection.
    gc.set_threshold(700, 10, 10)
    gc.freeze()  # which then skips the imports, and leaves their pages shared between workers
    folder = ModelFolder(arguments.model)
    with listen(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        # The library's remarks on its input would come with every request, and might quote one.
        logger.setLevel(logging.INFO)
        logging.getLogger("jslide").setLevel(logging.ERROR)
        if not (token or ipaddress.ip_address(host).is_loopback):
            logger.warning(f"Anyone who can reach {host} may use the model. Consider setting $JSLIDE_TOKEN.")
        logger.info(f"Serving {arguments.model} on http://{f'[{host}]' if ':' in host else host}:{port}")
        if arguments.workers == 1:
            work(listener, folder, token)
        else:
            supervise(listener, folder, token, arguments.workers)
