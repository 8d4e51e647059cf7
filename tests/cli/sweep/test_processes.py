import json
import sys

import pytest

from jslide.cli.sweep import processes
from jslide.cli.sweep.processes import Command, device_environments, run_all
from jslide.errors import ConfigError

# Claims its device, which fails if another job has it. The first two wait for each other.
JOB = """
import os, sys, time
folder, number = sys.argv[1], int(sys.argv[2])
os.mkdir(claim := f"{folder}/device{os.environ['DEVICE']}")
open(f"{folder}/started{number}", "w").close()
for _ in range(3000):
    if os.path.exists(f"{folder}/started0") and os.path.exists(f"{folder}/started1"):
        break
    time.sleep(0.01)
else:
    sys.exit(9)
time.sleep(0.1)
os.rmdir(claim)
print(os.environ["DEVICE"])
sys.exit(3 if number == 1 else 0)
"""


def test_jobs_run_side_by_side_one_a_device_and_a_failure_stops_no_other(tmp_path):
    commands = [
        Command(
            str(n),
            [sys.executable, "-c", JOB, str(tmp_path), str(n)],
            tmp_path / f"{n}.out",
            tmp_path / "log",
        )
        for n in range(5)
    ]
    ends = {}
    assert (
        run_all(commands, [{"DEVICE": "0"}, {"DEVICE": "1"}], lambda c, status: ends.update({c.name: status}))
        is None
    )
    assert ends == {"0": 0, "1": 3, "2": 0, "3": 0, "4": 0}
    assert {json.loads(command.output.read_text()) for command in commands} == {0, 1}


@pytest.mark.parametrize(
    ("visible", "limit", "gpus"),
    [(None, None, "012"), (None, 2, "01"), ("5, 3,7", None, "537"), ("5,3,7", 1, "5")],
)
def test_each_job_sees_one_of_the_gpus_that_the_user_allows(visible, limit, gpus, monkeypatch):
    monkeypatch.setattr(processes, "_probe", lambda: ("gpu", 3))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device_environments(limit) == [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus]
    with pytest.raises(ConfigError, match=r"is 4, but .* is 3"):
        device_environments(4)
