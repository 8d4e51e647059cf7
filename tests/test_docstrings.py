"""Runs the examples in the docstrings, on synthetic data."""

import doctest
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jslide

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("jslide/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """What the examples take as given."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("examples")
    kinds = rng.choice(["mugs", "fax", "clay", "tea"], 1500)
    texts = [f"a cup of {kind} " + " ".join(f"word{n}" for n in rng.integers(200, size=4)) for kind in kinds]
    labels = [[str(kind)] for kind in kinds]
    classifier = jslide.SlideClassifier(hidden=8, epochs=3, learning_rate=0.05, settings={"ranker_rows": 500})
    classifier.fit(texts[:750], labels[:750]).save(folder / "runs" / "shop")
    hidden, table = (rng.normal(size=(rows, 64)).astype(np.float32) for rows in (8, 100))
    return folder, {
        **{"jax": jax, "jnp": jnp, "nnx": nnx, "optax": optax, "jslide": jslide},
        **{"hidden": hidden, "inputs": hidden, "table": table, "targets": np.arange(8)},
        **{"ids": np.array([[3, 7], [9, -1]]), "values": np.ones((2, 2), np.float32)},
        **{"model": classifier.model_, "texts": texts[750:], "labels": labels[750:]},
        "head": jslide.SampledHead(100, 64, jslide.RowAdam(0.1), rngs=jax.random.key(0)),
    }


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_run(module, names, monkeypatch):
    monkeypatch.chdir(names[0])
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        results = doctest.testmod(importlib.import_module(module), globs=names[1], verbose=False)
    assert results.attempted and not results.failed
