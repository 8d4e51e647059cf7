"""One row's latency, and the first answer's, of a model with a pretrained encoder on one CPU thread.

    python experiments/encoder_latency.py data/debtags/test.jsonl MODEL_DIR --torch-python PYTHON \\
        [--release CHECKOUT ITS_MODEL_DIR]

PYTHON has sentence-transformers, which only encodes each text. jslide makes a whole prediction. A release is
a checkout of an earlier jslide, with a model that it trained. Each result is a JSON line. Linux only.

Times are CPU times on one core. The systems take turns, so that a busy machine slows them alike.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

STARTS, TURNS, ROWS_A_TURN = 3, 20, 10
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
OURS = "import jslide; model = jslide.load(sys.argv[1]); call = lambda text: model.predict([text])"
THEIRS = (
    "from sentence_transformers import SentenceTransformer as S; call = S(sys.argv[1], device='cpu').encode"
)
TIMER = """
import json, sys, time
{}
for line in sys.stdin:
    began = time.process_time()
    call(json.loads(line))
    print(time.process_time() - began, flush=True)
"""


def start(python: str, setup: str, model: str, source: Path) -> subprocess.Popen[str]:
    line, environment = [python, "-c", TIMER.format(setup), model], os.environ | ONE_THREAD
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(
        line, cwd=source, env=environment | {"PYTHONPATH": str(source)}, text=True, **pipes
    )


def seconds_of(process: subprocess.Popen[str], text: str) -> float:
    print(json.dumps(text), file=process.stdin, flush=True)
    return float(process.stdout.readline())


def first_answer(system: tuple[str, str, str, Path], text: str) -> tuple[float, float]:
    """The wall and the CPU seconds of a process that answers once."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with start(*system) as process:
        seconds_of(process, text)
        process.kill()
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", type=Path)
    parser.add_argument("model", type=os.path.abspath)
    parser.add_argument("--torch-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--release", nargs=2, type=os.path.abspath, metavar=("CHECKOUT", "ITS_MODEL_DIR"))
    parser.add_argument("--columns", nargs="+", default=["name", "description"])
    given, root = parser.parse_args(), Path(__file__).absolute().parents[1]
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    lines = given.test.read_text().splitlines()
    rows = map(json.loads, lines[:: max(len(lines) // (TURNS * ROWS_A_TURN), 1)])
    texts = [" ".join(row[column] for column in given.columns) for row in rows]
    encoder = json.loads(Path(given.model, "model.json").read_text())["settings"]["encoder"]
    systems = {
        "jslide": (sys.executable, OURS, given.model, root),
        "sentence-transformers, encoding alone": (given.torch_python, THEIRS, encoder, root),
    }
    if given.release:
        systems["jslide, earlier release"] = (sys.executable, OURS, given.release[1], given.release[0])

    ours = [name for name in systems if name.startswith("jslide")]
    starts = [{name: first_answer(systems[name], texts[0]) for name in ours} for _ in range(STARTS)]
    processes = {name: start(*system) for name, system in systems.items()}
    found: dict[str, list[float]] = {name: [] for name in systems}
    for turn in range(TURNS):
        some = texts[turn * ROWS_A_TURN :][:ROWS_A_TURN]
        for name, process in processes.items():
            found[name] += [seconds_of(process, text) for text in some]
    for name, process in processes.items():
        process.communicate()
        line = {
            "system": name,
            "encoder": encoder,
            "ms_1_row": round(1000 * statistics.median(found[name]), 2),
        }
        if name in ours:
            wall, cpu = map(statistics.median, zip(*(each[name] for each in starts), strict=True))
            line |= {"first_answer_s": round(wall, 2), "first_answer_cpu_s": round(cpu, 2)}
        print(json.dumps(line | {"load_average": round(os.getloadavg()[0], 1)}))


if __name__ == "__main__":
    main()
