"""An HTTP server whose workers share one model, and which swaps it with no downtime. For Linux and macOS.

    python server.py MODEL_DIR [--port 8000] [--workers 2]
    curl localhost:8000 -d '{"texts": ["a cup of clay"], "k": 3}'

SIGHUP loads MODEL_DIR anew, and SIGTERM stops. Either way, requests that have begun are answered.
"""

import argparse
import json
import os
import signal
from http.server import BaseHTTPRequestHandler, HTTPServer

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a core for each worker; NumPy reads it as it loads
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # a model on a GPU cannot be forked

import jslide

MOST_BYTES = 1 << 20
SIGNALS = {signal.SIGHUP, signal.SIGTERM, signal.SIGINT}


class Handler(BaseHTTPRequestHandler):
    model: "jslide.Model"  # quoted, so that no library starts a thread before the signals are blocked
    timeout = 10  # seconds that a silent client may hold a worker

    def do_POST(self) -> None:
        try:
            if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MOST_BYTES:
                raise ValueError(f"send 1 to {MOST_BYTES} bytes of JSON")
            status, answer = 200, self.tags(**json.loads(self.rfile.read(size)))
        except (ValueError, TypeError) as error:  # jslide's InputError is a ValueError
            status, answer = 400, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def tags(self, texts: list[str], k: int = 5, only: list[str] | None = None) -> list[dict[str, float]]:
        ids, scores = self.model.predict(texts, k, probabilities=True, only=only)
        names, rows = self.model.label_names, zip(ids.tolist(), scores.tolist(), strict=True)
        return [{names[i] if names else i: p for i, p in zip(*row, strict=True) if i >= 0} for row in rows]


def start_workers(server: HTTPServer, folder: str, count: int) -> list[int]:
    (model := jslide.load(folder)).warm_up()  # before the fork, so that the workers share all that it makes
    Handler.model, workers = model, []
    for _ in range(count):
        if not (pid := os.fork()):
            while signal.SIGUSR1 not in signal.sigpending():  # it is blocked, so it interrupts no request
                server.handle_request()
            os._exit(0)
        workers.append(pid)
    return workers


def stop_workers(workers: list[int]) -> None:
    for pid in workers:
        os.kill(pid, signal.SIGUSR1)
    for pid in workers:
        os.waitpid(pid, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", metavar="MODEL_DIR")
    parser.add_argument("--port", type=int, default=8000, help="0 for any that is free")
    parser.add_argument("--workers", type=int, default=2)
    given = parser.parse_args()
    signal.pthread_sigmask(signal.SIG_BLOCK, {*SIGNALS, signal.SIGUSR1})
    server = HTTPServer(("127.0.0.1", given.port), Handler)
    server.socket.listen(128)
    server.socket.settimeout(0.1)  # so that an idle worker looks up
    workers = start_workers(server, given.model, given.workers)
    print(f"Serving on port {server.server_port}", flush=True)
    while signal.sigwait(SIGNALS) == signal.SIGHUP:
        try:
            old, workers = workers, start_workers(server, given.model, given.workers)
        except jslide.InputError as error:
            print(f"Keeping the old model: {error}", flush=True)
        else:
            stop_workers(old)
            print("Swapped", flush=True)
    stop_workers(workers)


if __name__ == "__main__":
    main()
