"""The wall time of one train command, from text to a saved model and test metrics.

    python experiments/shaped.py amazon-670k data/shaped
    python experiments/end_to_end.py --train data/shaped/train.txt --test data/shaped/test.txt

The first run starts with empty data and compilation caches, and the others use what it left. Each prints one
JSON line. The model is saved while the test rows are scored, so `save_seconds` is only what is left of that.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--warm-runs", type=int, default=1)
    arguments, others = parser.parse_known_args()
    command = [sys.executable, "-m", "jslide.train", *others]
    with tempfile.TemporaryDirectory() as cache:
        for caches in ["cold"] + ["warm"] * arguments.warm_runs:
            with tempfile.TemporaryDirectory() as out:
                env, began = os.environ | {"JSLIDE_CACHE_DIR": cache}, time.perf_counter()
                finished = subprocess.run([*command, "--out", out], env=env, capture_output=True, text=True)
                wall = round(time.perf_counter() - began, 2)
            if finished.returncode:
                sys.exit(finished.stderr)
            result = json.loads(finished.stdout.splitlines()[-1])
            figures = {k: v for k, v in result.items() if k.startswith(("p@", "epochs")) or "seconds" in k}
            # On Linux. It is the most of any run so far.
            figures["peak_host_gb"] = round(
                resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 976_563, 1
            )
            print(json.dumps({"caches": caches, "wall_seconds": wall, **figures}), flush=True)


if __name__ == "__main__":
    main()
