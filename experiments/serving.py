"""Measure serving on a CPU, beside Omikuji, PECOS and fastText, and labels added by text.

    python experiments/serving.py DATA WORK CASE [--parts speed new-labels] [--peers-python PYTHON]

DATA has the folders that make_debian.py, make_tib_sid.py and `python -m jslide.data.wordnet` write. Models
are trained into WORK/CASE, unless they are there already. PYTHON has omikuji, libpecos, fasttext and
scikit-learn. Each result is a JSON line. Linux only.

Speed is CPU time on one thread. The systems take turns, so that a busy machine slows them alike.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from new_labels import found_shares, hold_out_labels, read_jsonl
from peers import read_xmc, row_slices
from tagging import command

import jslide

K = 5
HERE = Path(__file__).parent
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
STARTS, TURNS, ROWS_A_TURN, MIXED_CALLS = 5, 10, 50, 1000
Line = dict[str, Any]


class Case(NamedTuple):
    text: tuple[str, ...]  # its columns; none for numbered features
    labels: str


CASES = {
    "debtags": Case(("name", "description"), "tags"),
    "tib-sid": Case(("title", "text"), "labels"),
    "wordnet": Case((), ""),
}


class Bench:
    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.case = given, CASES[given.case]
        self.data, self.work = given.data / given.case, given.work / given.case

    def file(self, split: str) -> Path:
        return self.data / (f"{split}.jsonl" if self.case.text else f"{split}.txt")

    def examples(self, split: str) -> Line:
        if self.case.text:
            rows = read_jsonl(self.file(split))
            texts = [" ".join(row[column] for column in self.case.text) for row in rows]
            return {"rows": texts, "labels": [row[self.case.labels] for row in rows], "width": 0}
        x, y = read_xmc(self.file(split))
        rows = [[x.indices[own].tolist(), x.data[own].tolist()] for own in row_slices(x)]
        return {
            "rows": rows,
            "labels": [list(map(str, y.indices[own])) for own in row_slices(y)],
            "width": x.shape[1],
        }

    def trained(self, name: str = "model", source: Path | None = None) -> Path:
        if not (out := self.work / name).exists():
            source = source or self.data
            text = ("--label-text", source / "labels.jsonl") if self.case.text else ()
            files = "--train", source / self.file("train").name, "--test", self.file("test"), *text
            command("train", *files, "--out", out)
        return out

    def peer(self, name: str) -> Path:
        if not (out := self.work / name).exists():
            (partial := out.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
            line = [self.given.peers_python, HERE / "serving_systems.py", "train", name, partial]
            rows = json.dumps(self.examples("train"))
            subprocess.run(line, input=rows, text=True, env=ONE_THREAD, stdout=sys.stderr, check=True)
            partial.rename(out)
        return out

    def systems(self) -> dict[str, list[Any]]:
        """The command that starts each server."""
        ours, model = [sys.executable, HERE / "serving_systems.py", "serve"], self.trained()
        systems = {name: [*ours, name, model] for name in ("jslide", "jslide-fast")}
        if self.given.case != "debtags":  # whose labels are too few for an index
            systems["jslide-exact"] = [*ours, "jslide-exact", model]
        return systems | {n: [self.given.peers_python, *ours[1:], n, self.peer(n)] for n in self.given.peers}

    def speed(self) -> Iterator[Line]:
        test, systems, rng = self.examples("test"), self.systems(), np.random.default_rng(0)
        sample = rng.permutation(len(test["rows"]))[: self.given.rows]
        rows, truth = ([test[key][i] for i in sample] for key in ("rows", "labels"))
        starts = self.starts(systems, rows[0])
        yield from ({"system": name} | starts[name] for name in starts if name not in systems)
        with contextlib.ExitStack() as stack:
            servers = {name: stack.enter_context(started(line)) for name, line in systems.items()}
            latencies = self.latencies(servers, rows)
            for name, server in servers.items():
                answer = ask(server, {"rows": rows, "calls": [(len(rows), K)]})
                line = {"system": name, "rows": len(rows), "model_mb": megabytes(systems[name][-1])}
                line |= starts[name] | precisions(answer["labels"], truth) | latencies[name]
                line["batch_rows_a_second"] = round(len(rows) / answer["seconds"][0])
                yield line | (mixed_calls(server, rows) if name == "jslide" and self.case.text else {})

    def latencies(self, servers: dict[str, Any], rows: list[Any]) -> dict[str, Line]:
        """The median for one row; and for text, again with its features made beforehand."""
        found: dict[str, dict[str, list[float]]] = {name: {} for name in servers}
        for turn, some in enumerate(np.resize(np.arange(len(rows)), (TURNS, ROWS_A_TURN))):
            request = {"rows": [rows[i] for i in some], "calls": [(1, K)] * len(some), "warm_up": not turn}
            for name, server in servers.items():
                found[name].setdefault("ms_1_row", []).extend(ask(server, request)["seconds"])
                if self.case.text and name != "fasttext":
                    seconds = ask(server, request | {"featurized": True})["seconds"]
                    found[name].setdefault("ms_1_row_of_features", []).extend(seconds)
        return {
            name: {key: round(1000 * np.median(s), 3) for key, s in own.items()}
            for name, own in found.items()
        }

    def starts(self, systems: dict[str, list[Any]], row: Any) -> dict[str, Line]:
        """From the start of a process to its first answer."""
        request = json.dumps({"rows": [row], "calls": [(1, K)]})
        ways = {name: (line, request) for name, line in systems.items()}
        ways["import numpy, scipy.sparse"] = (
            [sys.executable, "-uc", "import numpy, scipy.sparse; print(input()); input()"],
            "",
        )
        if self.case.text:
            ways["python -m jslide.predict"] = (
                [sys.executable, "-m", "jslide.predict", self.trained(), "-"],
                row,
            )
        found: dict[str, list[tuple[float, float, int]]] = {name: [] for name in ways}
        for _ in range(STARTS if self.given.case == "debtags" else 1):
            for name, (line, request) in ways.items():
                began = time.perf_counter()
                with started(line) as process:
                    answer_to(process, request)
                    found[name].append((time.perf_counter() - began, *usage(process.pid)))
        keys = "first_answer_s", "first_answer_cpu_s", "private_mb"
        return {
            name: dict(zip(keys, np.median(runs, axis=0).round(2).tolist(), strict=True))
            for name, runs in found.items()
        }

    def new_labels(self) -> Iterator[Line]:
        hold_out_labels(self.data, self.case.labels, held := self.work / "held")
        model, out, test = self.trained("held/model", held), held / "relabelled", self.examples("test")
        began = time.perf_counter()
        arguments = model, out, "--add", held / "added.jsonl", "--overwrite"
        subprocess.run([sys.executable, "-m", "jslide.relabel", *arguments], check=True)
        line = {"relabel_s": round(time.perf_counter() - began, 1)}
        yield line | found_shares(
            jslide.load(model),
            jslide.load(out),
            test["rows"],
            test["labels"],
            self.data,
            self.examples("train")["rows"],
        )


@contextlib.contextmanager
def started(line: list[Any]) -> Iterator[subprocess.Popen[str]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(line, env=ONE_THREAD, encoding="utf-8", **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def answer_to(process: subprocess.Popen[str], line: str) -> str:
    print(line, file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        sys.exit(f"{process.args} gave no answer")
    return answer


def ask(process: subprocess.Popen[str], request: Line) -> Line:
    return json.loads(answer_to(process, json.dumps(request)))


def usage(pid: int) -> tuple[float, int]:
    """Its CPU seconds so far, and its private memory in MB. Mapped files are shared, and do not count."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(status["RssAnon"].split()[0]) * 1024 // 10**6


def mixed_calls(server: subprocess.Popen[str], rows: list[Any]) -> Line:
    """Calls of 1 to 64 rows and a k of 1 to 100. One that stalls takes many times what its size does."""
    rng = np.random.default_rng(0)
    sizes, ks = (np.exp(rng.uniform(0, np.log(most + 1), MIXED_CALLS)).astype(int) for most in (64, 100))
    request = {"rows": [rows[i] for i in rng.integers(len(rows), size=sizes.sum())]}
    seconds = np.array(ask(server, request | {"calls": np.column_stack([sizes, ks]).tolist()})["seconds"])
    usual = np.polyval(np.polyfit(sizes, seconds, 1), sizes)
    return {
        "mixed_slowest_ms": round(1000 * seconds.max(), 1),
        "mixed_most_over_usual": round((seconds / usual).max(), 1),
    }


def precisions(found: list[list[str]], truth: list[list[str]]) -> Line:
    hits = [[label in true for label in own] for own, true in zip(found, truth, strict=True)]
    return {f"p@{k}": round(100 * sum(sum(row[:k]) for row in hits) / k / len(hits), 2) for k in (1, K)}


def megabytes(folder: Path) -> float:
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".png")
    return round(sum(path.stat().st_size for path in files) / 1e6, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("case", choices=CASES)
    parts = ["speed", "new-labels"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", nargs="*", default=["omikuji", "pecos", "fasttext"])
    parser.add_argument("--peers-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--rows", type=int, help="a random sample of the test rows, for speed (default: all)")
    bench = Bench(given := parser.parse_args())
    for part in (part for part in given.parts if bench.case.text or part != "new-labels"):
        for line in getattr(bench, part.replace("-", "_"))():
            print(json.dumps({"data": given.case, "part": part} | line), flush=True)


if __name__ == "__main__":
    main()
