import errno
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.errors import ModelError
from jslide.model.model import load
from jslide.storage import array_files
from jslide.storage import folder as storage
from jslide.storage.folder import has_model
from tests import stored

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "storage" / "formats"


def assert_same(found, model):
    assert (stored.architecture_of(found), found.schema) == (stored.architecture_of(model), model.schema)
    assert (found.training_rows, found.settings) == (model.training_rows, model.settings)
    np.testing.assert_array_equal(found.label_counts, model.label_counts)
    arrays, expected = map(stored.arrays_of, (found, model))
    assert arrays.keys() == expected.keys()
    for name, array in arrays.items():
        assert (array.dtype, array.shape) == (expected[name].dtype, expected[name].shape)
        assert array.tobytes() == expected[name].tobytes()


def subfolders(folder):
    return list(folder.glob("weights-*"))


@pytest.mark.parametrize(
    ("version", "kind"),
    [*((n + 1, "") for n in range(storage.FORMAT)), (2, "-compact"), (2, "-encoder"), (3, "-encoder")],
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
    np.testing.assert_allclose(scores, expected["scores"], atol=2e-3 if kind else 3e-4)


def test_round_trip_in_pieces(make_model, tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "PIECE_BYTES", 1000)
    model = make_model(settings={"hidden": [16], "out": None})
    table, inputs = (stored.weights_of(model)[name] for name in ("label_table", "input_table"))
    model = stored.with_weights(
        model, label_table=table.astype(jnp.bfloat16), input_table=np.asfortranarray(inputs)
    )
    assert not has_model(tmp_path / "a" / "b")
    model.save(tmp_path / "a" / "b")
    assert has_model(tmp_path / "a" / "b")
    assert_same(load(tmp_path / "a" / "b"), model)


def test_a_cpu_uses_the_mapped_file_without_a_copy(model, tmp_path):
    model.save(tmp_path)
    table = load(tmp_path)._runtime.get("exact")[0].encoder.labels.vectors.codes
    assert jax.default_backend() != "cpu" or isinstance(table.base, np.memmap)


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


@pytest.mark.parametrize(("owner", "name"), [("jslide.storage.folder", "write_piece"), ("os", "replace")])
def test_a_full_disk_leaves_the_last_model(model, make_model, tmp_path, monkeypatch, owner, name):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model.save(tmp_path)
    monkeypatch.setattr(f"{owner}.{name}", full)
    with pytest.raises(ModelError, match=r"No space left.*unchanged"):
        make_model(seed=1).save(tmp_path, overwrite=True)
    assert_same(load(tmp_path), model)
    assert len(subfolders(tmp_path)) == 1


def test_a_crash_leaves_the_last_model_and_the_next_save_clears_up(model, tmp_path):
    model.save(tmp_path)
    script = """
import os, sys
from jslide.storage import folder as storage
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
    broken = stored.with_weights(model, label_table=table)
    with pytest.raises(ModelError, match=r"network_labels.*not finite"):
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
