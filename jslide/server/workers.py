"""The processes that answer on one socket."""

from __future__ import annotations

import logging
import multiprocessing
import multiprocessing.connection
import signal
import socket
import sys
import threading

import uvicorn

from jslide.errors import ConfigError
from jslide.server.app import make_app
from jslide.server.folder import POLL_SECONDS, ModelFolder

logger = logging.getLogger("jslide.server")

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than proxies keep theirs, or they would send on one that is being closed
_SHUTDOWN_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port} ({error}). Choose another.") from None
    # Connections inherit it. Without it, each answer's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def work(listener: socket.socket, folder: ModelFolder, token: str | None) -> None:
    """Answers until SIGTERM or SIGINT, and then finishes the requests in flight."""
    config = uvicorn.Config(
        make_app(folder, token),
        ws="none",
        log_config=None,
        access_log=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):  # Uvicorn raises them again once it has stopped
        signal.signal(number, server.handle_exit)
    if parent := multiprocessing.parent_process():

        def stop_with_parent() -> None:
            parent.join()
            server.should_exit = True

        threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([listener])


def supervise(listener: socket.socket, folder: ModelFolder, token: str | None, count: int) -> None:
    """Forks `count` workers, and replaces any that dies.

    This process follows the folder too, so a new worker starts at once, and with the last good model.
    """

    def start() -> multiprocessing.process.BaseProcess:
        worker = multiprocessing.get_context("fork").Process(target=work, args=(listener, folder, token))
        worker.start()
        return worker

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    workers = []
    try:
        for _ in range(count):
            workers.append(start())
        while True:
            multiprocessing.connection.wait([worker.sentinel for worker in workers], POLL_SECONDS)
            for slot, worker in enumerate(workers):
                if (status := worker.exitcode) is None:
                    continue
                if status > 0:  # an error of its own, which the next would meet too
                    raise RuntimeError(f"worker {worker.pid} failed with status {status}")
                workers[slot] = start()
                logger.warning(f"Worker {worker.pid} ended ({status}). {workers[slot].pid} replaces it.")
            folder.refresh()
    finally:
        listener.close()
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()
