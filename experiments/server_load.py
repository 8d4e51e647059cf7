"""`jslide serve` under load, beside Annif's own server with Omikuji. Needs aiohttp and psutil. Linux only.

    python experiments/server_load.py data/debtags MODEL_DIR WORK [--annif ENVIRONMENT/bin]

Each of 32 clients asks Annif's suggest route for the 10 best labels of one test text after another. In
jslide's run the model is replaced after a third of the time, by one whose labels have other names, and a
worker is killed after two thirds. Every answer is checked against the library's. ENVIRONMENT has
annif[omikuji] and gunicorn; its project is trained into WORK. Each result is a JSON line.
"""

from __future__ import annotations

import argparse
import asyncio
import collections
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil
from new_labels import read_jsonl

import jslide
from jslide.server.workers import listen

CLIENTS, WORKERS, K, TEXTS = 32, 2, 10, 1000
PROJECT, NEW = "debtags", " (new)"
ANNIF_PROJECT = (
    f"[{PROJECT}]\nname=Debtags\nlanguage=en\nbackend=omikuji\nanalyzer=snowball(english)\nvocab=tags\n"
)
Line = dict[str, Any]


class Call(NamedTuple):
    began: float
    ended: float
    row: int
    body: bytes | None  # None if it failed


def text_of(row: Line) -> str:
    return " ".join(f"{row['name']} {row['description']}".split())


@contextlib.contextmanager
def server(line: list[Any], folder: Path) -> Iterator[tuple[psutil.Process, str]]:
    """{port} in its command is a free one."""
    with listen("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    words = [str(word).format(port=port) for word in line]
    with subprocess.Popen(words, cwd=folder, env=environment, stdout=sys.stderr) as process:
        try:
            yield psutil.Process(process.pid), f"http://127.0.0.1:{port}/v1/projects/{PROJECT}/suggest"
        finally:
            process.terminate()


async def ask(url: str, texts: list[str], seconds: float) -> list[Call]:
    calls, end = [], time.perf_counter() + seconds

    async def client(row: int) -> None:
        async with aiohttp.ClientSession() as session:
            while (began := time.perf_counter()) < end:
                row, body = (row + CLIENTS) % len(texts), None
                with contextlib.suppress(aiohttp.ClientError):
                    async with session.post(url, data={"text": texts[row]}) as response:
                        body = await response.read() if response.ok else None
                calls.append(Call(began, time.perf_counter(), row, body))

    await asyncio.gather(*map(client, range(CLIENTS)))
    return calls


async def measure(
    process: psutil.Process, url: str, texts: list[str], seconds: float, upset: Callable[[], Coroutine] | None
) -> tuple[Line, list[Call]]:
    while not all(call.body for call in await ask(url, texts, 0.01)):  # it is still starting
        await asyncio.sleep(1)
    await ask(url, texts, 10)  # so that every worker has loaded what it loads lazily
    cpu, megabytes = {}, []

    def sample() -> None:
        total = 0
        for each in (process, *process.children()):
            with contextlib.suppress(psutil.Error):
                cpu[each.pid], total = sum(each.cpu_times()[:2]), total + each.memory_full_info().pss
        megabytes.append(round(total / 1e6))

    sample()
    before, load = sum(cpu.values()), asyncio.create_task(ask(url, texts, seconds))
    events = asyncio.create_task(upset() if upset else asyncio.sleep(0, {}))
    while not load.done():
        await asyncio.wait([load], timeout=1)
        sample()
    answered = [call for call in load.result() if call.body]
    p50, p99 = np.percentile([1000 * (call.ended - call.began) for call in answered], [50, 99])
    line = {"answers": len(answered), "failures": len(load.result()) - len(answered)}
    line |= {"a_second": round(len(answered) / seconds), "p50_ms": round(p50, 1), "p99_ms": round(p99, 1)}
    line |= {"cpu_ms_each": round(1000 * (sum(cpu.values()) - before) / len(answered), 2)}
    line |= {"pss_mb": megabytes[::5], "load_average": round(os.getloadavg()[0], 1)}
    return line | await events, load.result()


def run_jslide(given: argparse.Namespace, texts: list[str]) -> Line:
    model, folder = jslide.load(given.model), given.work / PROJECT
    model.save(folder, overwrite=True)
    renamed = model.relabel(rename={name: name + NEW for name in model.label_names})
    ids, scores = model.predict(texts, 2 * K, probabilities=True)
    moments = {}

    async def upset() -> Line:
        await asyncio.sleep(given.seconds / 3)
        await asyncio.to_thread(renamed.save, folder, overwrite=True)
        moments["saved"] = time.perf_counter()
        await asyncio.sleep(given.seconds / 3)
        worker = max(process.children(), key=lambda each: len(each.net_connections()))
        clients = sum(each.status == "ESTABLISHED" for each in worker.net_connections())
        worker.kill()
        moments["killed"] = time.perf_counter()
        return {"clients_of_killed_worker": clients}

    line = [given.python, "-m", "jslide", "serve", PROJECT, "--port", "{port}", "--workers", WORKERS]
    with server(line, given.work) as (process, url):
        result, calls = asyncio.run(measure(process, url, texts, given.seconds, upset))
    counts, last_old = collections.Counter[str](), 0.0
    for call in calls:
        if not call.body:
            counts["failures_far_from_kill"] += not call.began - 0.5 < moments["killed"] < call.ended
            continue
        found, row = json.loads(call.body)["results"], call.row
        suffix = NEW if found[0]["uri"].endswith(NEW) else ""
        wanted = {
            model.label_names[i] + suffix: score for i, score in zip(ids[row], scores[row], strict=True)
        }
        got = [[each["score"] for each in found], [wanted.get(each["uri"], -1) for each in found]]
        counts["wrong"] += len(found) != K or bool(np.abs(got - scores[row, :K]).max() > 1e-3)
        last_old = last_old if suffix else max(last_old, call.ended)
    return result | counts | {"swap_s": round(last_old - moments["saved"], 1)}


def run_annif(given: argparse.Namespace, texts: list[str]) -> Line:
    if not ((home := given.work / "annif") / "data" / "projects" / PROJECT / "omikuji-model").exists():
        home.mkdir(parents=True, exist_ok=True)
        (home / "projects.cfg").write_text(ANNIF_PROJECT)
        labels, rows = (read_jsonl(given.data / f"{name}.jsonl") for name in ("labels", "train"))
        (home / "tags.tsv").write_text("".join(f"<tag:{row['label']}>\t{row['text']}\n" for row in labels))
        uris = (" ".join(f"<tag:{tag}>" for tag in row["tags"]) for row in rows)
        (home / "train.tsv").write_text("".join(map("{}\t{}\n".format, map(text_of, rows), uris)))
        for words in (["load-vocab", "tags", "tags.tsv", "-L", "en"], ["train", PROJECT, "train.tsv"]):
            subprocess.run([given.annif / "annif", *words], cwd=home, stdout=sys.stderr, check=True)
    line = [
        given.annif / "gunicorn",
        "annif:create_app()",
        "--bind",
        "127.0.0.1:{port}",
        "--workers",
        WORKERS,
    ]
    line += ["--worker-class", "uvicorn.workers.UvicornWorker", "--timeout", "300"]
    with server(line, home) as (process, url):
        return asyncio.run(measure(process, url, texts, given.seconds, None))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "model", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--annif", type=Path, metavar="ENVIRONMENT/bin")
    parser.add_argument("--python", default=sys.executable, help="that runs jslide serve")
    parser.add_argument("--seconds", type=float, default=60)
    given = parser.parse_args()
    texts = list(map(text_of, read_jsonl(given.data / "test.jsonl")[:TEXTS]))
    print(json.dumps({"system": "jslide"} | run_jslide(given, texts)), flush=True)
    if given.annif:
        print(json.dumps({"system": "Annif with Omikuji"} | run_annif(given, texts)))


if __name__ == "__main__":
    main()
