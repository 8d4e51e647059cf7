import errno
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.errors import ModelError
from jslide.inference.model import Model, load
from jslide.saved import array_files
from jslide.saved import folder as storage
from jslide.saved.folder import has_model
from tests import stored

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "saved" / "formats"


def assert_same(found, model):
    assert (stored.architecture_of(found), found.schema) == (stored.architecture_of(model), model.schema)
    assert (found.training_rows, found.settings) == (model.training_rows, model.settings)
    np.testing.assert_array_equal(found.label_counts, model.label_counts)
    for arrays, expected in (
        (stored.weights_of(found), stored.weights_of(model)),
        (stored.extras_of(found), stored.extras_of(model)),
    ):
        assert arrays.keys() == expected.keys()
        for name, array in arrays.items():
            assert (array.dtype, array.shape) == (expected[name].dtype, expected[name].shape)
            assert array.tobytes() == np.asarray(expected[name]).tobytes()


def changed(model, **weights):
    counts = model.label_counts, model.training_rows
    return Model(
        stored.architecture_of(model),
        stored.weights_of(model) | weights,
        model.schema,
        *counts,
        model.settings,
        stored.extras_of(model),
    )


def subfolders(folder):
    return list(folder.glob("weights-*"))


@pytest.mark.parametrize(
    ("version", "kind"), [*((n + 1, "") for n in range(storage.FORMAT)), (2, "-compact"), (2, "-encoder")]
)
def test_every_format_still_loads(version, kind):
    """When FORMAT rises, save a tiny model as formats/format-N, with its predictions for a few texts in
    formats/format-N.json. Never change or save again the models of older formats.
    """
    folder = SAVED / f"format-{version}{kind}"
    expected, model = json.loads(folder.with_suffix(".json").read_text()), load(folder)
    assert json.loads((folder / "model.json").read_text())["format"] == version
    ids, scores = model.predict(expected["texts"], k=5)
    assert [[model.label_names[i] for i in row] for row in ids] == expected["labels"]
    np.testing.assert_allclose(scores, expected["scores"], atol=2e-3 if kind else 1e-4)


def test_round_trip_in_pieces(make_model, tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "PIECE_BYTES", 1000)
    extras = {"ids": np.arange(700, dtype=np.int32), "none": np.zeros((0, 2), np.float32)}
    model = make_model(settings={"hidden": [16], "out": None}, extras=extras)
    table, inputs = (stored.weights_of(model)[name] for name in ("label_table", "input_table"))
    model = changed(
        model, label_table=jax.device_put(table.astype(jnp.bfloat16)), input_table=np.asfortranarray(inputs)
    )
    assert not has_model(tmp_path / "a" / "b")
    model.save(tmp_path / "a" / "b")
    assert has_model(tmp_path / "a" / "b")
    assert_same(load(tmp_path / "a" / "b"), model)


def test_pieces_from_a_device_are_all_of_one_shape(tmp_path, monkeypatch):
    class OnCard:
        shape, dtype, device, taken = (10, 2), np.dtype("float32"), SimpleNamespace(platform="gpu"), []

        def __len__(self):
            return 10

        def take(self, ids, **options):
            self.taken.append(len(ids))
            return jnp.asarray(rows).take(ids, **options)

    rows, block, path = np.arange(20.0, dtype=np.float32).reshape(10, 2), OnCard(), tmp_path / "a.npy"
    block.addressable_shards = [SimpleNamespace(index=[slice(0, 10)], data=block, replica_id=0)]
    monkeypatch.setattr(array_files, "PIECE_BYTES", 32)
    path.write_bytes(array_files.header("float32", rows.shape))
    for job in array_files.write_jobs(path, block, rows.shape):
        job()
    np.testing.assert_array_equal(np.load(path), rows)
    assert block.taken == [4, 4, 4]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a card has its own memory")
def test_a_cpu_uses_the_mapped_file_without_a_copy(model, tmp_path):
    model.save(tmp_path)
    loaded = load(tmp_path)
    table = stored.weights_of(loaded)["label_table"]
    assert isinstance(table.base, np.memmap)
    assert loaded._device.index.vectors.table.unsafe_buffer_pointer() == table.ctypes.data
    assert loaded._host.table.table is table


def test_replacing_needs_consent_and_keeps_other_files(model, make_model, tmp_path):
    (tmp_path / "weights-mine").mkdir()
    (tmp_path / "config.toml").write_text("seed = 1")
    model.save(tmp_path)
    in_use, other = load(tmp_path), make_model(seed=1)
    with pytest.raises(ModelError, match="has a model already"):
        other.save(tmp_path)
    assert_same(load(tmp_path), model)
    other.save(tmp_path, overwrite=True)
    assert_same(load(tmp_path), other)
    assert_same(in_use, model)
    assert len(subfolders(tmp_path)) == 2
    assert (tmp_path / "weights-mine").is_dir()
    assert (tmp_path / "config.toml").read_text() == "seed = 1"


def test_saves_and_loads_at_once_see_whole_models(model, tmp_path):
    model.save(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda i: assert_same(load(tmp_path), model) if i % 2 else model.save(tmp_path, True),
                range(16),
            )
        )
    assert len(subfolders(tmp_path)) == 1


@pytest.mark.parametrize(("owner", "name"), [(array_files, "write_piece"), (os, "replace")])
def test_a_full_disk_leaves_the_last_model(model, make_model, tmp_path, monkeypatch, owner, name):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model.save(tmp_path)
    monkeypatch.setattr(owner, name, full)
    with pytest.raises(ModelError, match=r"No space left.*unchanged"):
        make_model(seed=1).save(tmp_path, overwrite=True)
    assert_same(load(tmp_path), model)
    assert len(subfolders(tmp_path)) == 1


def test_a_crash_leaves_the_last_model_and_the_next_save_clears_up(model, tmp_path):
    model.save(tmp_path)
    script = """
import os, sys
from jslide.saved import folder as storage
saved = storage.read_model(sys.argv[1])
os.replace = lambda *_: os._exit(9)
storage.write_model(sys.argv[1], saved._replace(settings={"seed": 1}), overwrite=True)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT).returncode == 9
    assert_same(load(tmp_path), model)
    assert len(subfolders(tmp_path)) == 2
    model.save(tmp_path, overwrite=True)
    assert len(subfolders(tmp_path)) == 1


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, np.nan), (jnp.bfloat16, -np.inf)])
def test_weights_that_are_not_finite_are_never_saved(model, make_model, tmp_path, dtype, value):
    model.save(tmp_path)
    table = stored.weights_of(model)["label_table"].astype(dtype)
    table[-1, -1] = value
    broken = changed(model, label_table=table)
    with pytest.raises(ModelError, match=r"label_table.*not finite"):
        broken.save(tmp_path, overwrite=True)
    assert_same(load(tmp_path), model)


def test_any_damaged_file_is_named(tmp_path):
    folder = shutil.copytree(SAVED / "format-1", tmp_path / "model")
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert {"model.json", "idf.npy", "vote_rule.npy", "label_names.json"} < {path.name for path in paths}
    for path in paths:
        good = path.read_bytes()
        flips = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(3, len(good), 97)]
        for bad in (b"", good[: len(good) // 2], good + b"0", *flips, None):
            path.unlink() if bad is None else path.write_bytes(bad)
            with pytest.raises(ModelError, match=path.name):
                load(folder)
        path.write_bytes(good)


def test_a_newer_format_and_a_wrong_path_are_explained(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"format": storage.FORMAT + 1}))
    for folder, message in [
        ("", "newer.*Upgrade"),
        ("model.json", "is a file"),
        ("absent", "does not exist"),
    ]:
        with pytest.raises(ModelError, match=message):
            load(tmp_path / folder)


def test_a_pickle_is_never_opened(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="objects"):
        array_files.map_array(tmp_path / "objects.npy", "object", (1,))


def test_two_processes_predict_and_save_together(model, X, tmp_path):
    model.save(tmp_path / "before")
    np.save(tmp_path / "X.npy", X.toarray())
    script = """
import sys, jax, numpy as np
from jslide.errors import ModelError
from jslide.inference.model import Model, load
folder, port, rank = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
model = load(f"{folder}/before", devices=4)
model.save(f"{folder}/after")
np.save(f"{folder}/ids{rank}.npy", model.predict(np.load(f"{folder}/X.npy"))[0])
try:
    model.save(f"{folder}/after")
except ModelError as error:
    print(error)
"""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}

    def run(rank):
        command = [sys.executable, "-c", script, tmp_path, port, rank]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120)

    with ThreadPoolExecutor(2) as pool:
        for rank, done in enumerate(pool.map(run, "01")):
            assert done.returncode == 0, done.stderr
            assert "has a model already" in done.stdout
            np.testing.assert_array_equal(np.load(tmp_path / f"ids{rank}.npy"), model.predict(X)[0])
    assert_same(load(tmp_path / "after"), model)
