import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from jslide import read_xmc
from jslide.components.network import budget
from jslide.components.network.architecture import Architecture
from jslide.config.files import parse_assignments
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError
from jslide.io.matrices import with_width
from jslide.loop import memory
from jslide.ops.shards import ONE_SHARD
from jslide.training.defaults import resolve
from tests.training.conftest import train


@pytest.fixture
def free(monkeypatch):
    return lambda count: monkeypatch.setattr(budget, "free_bytes", lambda *_: int(count))


def check(run):
    config = resolve(run.config, run.data)
    return budget.check(Architecture.of(config, run.data), run.data, config)


def needed(run):
    config = resolve(run.config, run.data)
    return budget.needed_bytes(Architecture.of(config, run.data), run.data, config)


def test_free_memory_leaves_out_what_other_programs_hold(monkeypatch):
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 80 << 30, "bytes_in_use": 0})
    monkeypatch.setattr(memory.jax, "local_devices", lambda: [gpu])
    monkeypatch.setattr(memory, "_gpu_free_bytes", lambda: 2 << 30)
    assert memory.free_bytes(ONE_SHARD, 9 << 30) == 2 << 30


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2 5 2000000000\n0 0:1\n1 1:1\n", "2,000,000,000 labels.*check the header"),
        ("0 0:1\n1999999999 1:1\n1 1:1\n", "the label id 1999999999 in line 2"),
        ("0 0:1\n1 1:1\n1 1999999999:1\n", "the feature id 1999999999 in line 3"),
    ],
)
def test_huge_sizes_are_refused_before_anything_is_allocated(make_run, tmp_path, free, text, cause):
    free(80e9)
    (tmp_path / "train.txt").write_text(text)
    with pytest.raises(ConfigError, match=cause) as refusal:
        train(make_run(read_xmc(tmp_path / "train.txt"), hidden=[512], active_labels=None))
    assert re.search(r"needs about [\d,.]+ GB a device, and 80.0 GB is free.*devices=N", str(refusal.value))


def test_a_stray_id_that_fits_is_pointed_out(make_run, tmp_path, caplog):
    (tmp_path / "train.txt").write_text("0 0:1\n999999 1:1\n")
    check(make_run(read_xmc(tmp_path / "train.txt")))
    assert "the label id 999999 in line 2" in caplog.text


@pytest.mark.parametrize(
    ("gigabytes", "settings", "last"),
    [
        (5, {}, "second_moment=row"),
        (3, {}, "b1=0"),
        (1.8, {}, "weights_dtype=bfloat16"),
        (0.5, {}, "hidden=[128]"),
        (4, {"sampler": "full", "batch_size": 251, "hidden": [16]}, "batch_size=62"),
    ],
)
def test_the_settings_that_are_suggested_fit(make_run, data, free, gigabytes, settings, last):
    free(gigabytes * 1e9)
    large = Dataset(data.features, with_width(data.labels, 10**6 * (2 if settings else 1)))
    settings = {"hidden": [512], "b1": 0.9, "second_moment": "element", "weights_dtype": "float32"} | settings
    settings["full_precision"] = False
    with pytest.raises(ConfigError, match="It would fit with --set") as refusal:
        check(make_run(large, **settings))
    suggested = str(refusal.value).partition("--set")[2].split()
    assert suggested[-1] == last
    check(make_run(large, **settings | parse_assignments(suggested)))


def test_data_stays_on_the_host_when_the_device_is_short(make_run, free):
    run = make_run()
    assert check(run)
    free(needed(run) + 10_000)
    assert not check(run)
    with pytest.raises(ConfigError, match=r"--set data_on_device=false$"):
        check(make_run(data_on_device=True))


def test_the_best_weights_need_room_on_the_host_or_the_device(make_run, monkeypatch, free):
    run = make_run()
    free(2 * needed(run))
    monkeypatch.setattr(budget, "shares_host_memory", lambda: False)
    monkeypatch.setattr(budget, "host_free_bytes", lambda: 1000)
    check(make_run())
    with pytest.raises(ConfigError, match="best weights on the host"):
        check(make_run(valid_rows=4))
    free(1e9)
    check(make_run(valid_rows=4))


@pytest.mark.parametrize(
    ("line", "root", "limit", "field"),
    [
        ("0::/run/step", "", "memory.max", "anon"),
        ("4:cpu,memory:/run/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_any_enclosing_cgroup_counts_less_what_is_in_use(
    tmp_path, monkeypatch, line, root, limit, field
):
    (tmp_path / "cgroup").write_text(f"9:pids:/other\n{line}\n")
    for group, most in (("run/step", "max"), ("run", "5000"), ("", "9000")):
        (folder := tmp_path / root / group).mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / "memory.stat").write_text(f"file 900\n{field} 2000\nanon_thp 5\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.host_free_bytes() == 3000


@pytest.mark.slow
def test_the_disk_check_asks_for_about_what_a_save_takes(make_run, tmp_path, monkeypatch):
    run = make_run(neighbours=5, epochs=1)
    train(run)[0].save(tmp_path)
    saved = sum(path.stat().st_size for path in tmp_path.rglob("*.npy"))
    usage, config = shutil.disk_usage(tmp_path), resolve(run.config, run.data)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(0.8 * saved)))
    with pytest.raises(ConfigError, match="the model will take"):
        budget.check_disk(Architecture.of(config, run.data), run.data, config, tmp_path)


def test_a_disk_too_small_for_the_model_is_refused_before_training(make_run, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ConfigError, match=r"the model will take .* choose another --out"):
        train(make_run(out=tmp_path / "new" / "out", should_stop=pytest.fail))


@pytest.mark.slow
def test_empty_and_very_long_rows_have_the_loss_of_a_dense_softmax(make_run, weights_of):
    rng, rows, size = np.random.default_rng(0), 60, 400
    x, y = (np.zeros((rows, size), np.float32) for _ in range(2))
    for row in range(rows):
        x[row, rng.choice(size, 300 if row == 2 else 3, replace=False)] = row not in (0, 4)
        y[row, rng.choice(size, 200 if row == 3 else 2, replace=False)] = row not in (1, 4)
    data = Dataset(sparse.csr_matrix(x), sparse.csr_matrix(y))
    settings = {"sampler": "full", "loss": "softmax", "head": "dot", "normalize": False, "batch_size": 4}
    settings |= {"dropout": 0.0, "input_dropout": 0.0, "label_weight_power": 0.5, "output_bias": False}
    run = make_run(data, **settings, init_scale=0.2, bias_init_scale=0.2, learning_rate=1e-20, epochs=1)
    model, progress = train(run)
    weights = weights_of(model)
    logits = (x @ weights["input_table"] + weights["bias_0"]) @ weights["label_table"].T
    losses = (y * (np.log(np.exp(logits).sum(axis=1, keepdims=True)) - logits)).sum(axis=1)
    expected = (losses / np.sqrt(np.maximum(y.sum(axis=1), 1))).mean()
    assert progress.history[0]["loss"] == pytest.approx(expected, rel=1e-3)

    sampled = make_run(data, batch_size=4, active_labels=384, hidden=[16], epochs=25, dropout=0.0)
    ids, _ = train(sampled)[0].predict(x, k=1)
    hits = y[np.arange(rows), ids[:, 0]]
    assert hits[[0, 2, 3]].all() and hits[5:].mean() > 0.9
