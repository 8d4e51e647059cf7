import jax
import pytest

from jslide.cli import cluster, train
from jslide.errors import ConfigError


@pytest.fixture
def joined(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *given, **_: calls.append(given))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    return calls


@pytest.mark.parametrize(
    ("environment", "has_all_gpus"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x4),1"}, True),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, False),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, True),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "JAX_LOCAL_DEVICE_IDS": "2"}, False),
        ({}, False),  # JAX then gives it all of them by itself
    ],
)
def test_a_host_s_only_process_gets_all_its_gpus(joined, monkeypatch, environment, has_all_gpus):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cluster.join_processes("auto", None, None)
    assert (joined[0][3] is not None and set(range(8)) <= set(joined[0][3])) == has_all_gpus


def test_processes_meet_before_they_read_and_say_what_they_await(joined, tmp_path, caplog, quiet_command):
    caplog.set_level("INFO", "jslide")
    (tmp_path / "rows.txt").write_text("0 0:1\n")
    team = "--coordinator host0:1 --processes 2 --process-index 0"
    line = f"--train {tmp_path}/rows.txt --out {tmp_path}/out {team}"
    with pytest.raises(ConfigError, match="gives 9 labels"):
        train.main([*line.split(), "--set", "labels=9"])
    assert joined and "for 2 processes to meet at host0:1" in caplog.text
