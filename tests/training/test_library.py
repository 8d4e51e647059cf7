"""The public modules and `train_model`, beside the command's trainer."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import sparse

import jslide
from jslide.data.dataset import Dataset
from jslide.storage.run_folder import checkpoint_numbers
from tests import stored
from tests.training.conftest import train

ROOT = Path(__file__).parents[2]
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU adds in any order")


@pytest.fixture(autouse=True)
def free_promotion():
    """Which Flax's and Optax's own code needs."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@on_cpu
@pytest.mark.slow
def test_a_loop_over_the_public_modules_ends_bit_identical_to_the_command_s(make_run, request):
    if "fusion_emitters" in os.environ["XLA_FLAGS"]:  # the suite's older code generator rounds by context
        command = [sys.executable, "-m", "pytest", "-q", request.node.nodeid]
        subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"},
            check=True,
        )
        return
    rng = np.random.default_rng(0)
    ids, targets = (np.sort(np.argsort(rng.random((96, n)))[:, :4]) for n in (67, 211))
    values = rng.random(ids.shape, np.float32)
    data = Dataset(
        sparse.csr_matrix((values.ravel(), ids.ravel(), np.arange(97) * 4), (96, 67), np.float32),
        sparse.csr_matrix((np.ones(96 * 4), targets.ravel(), np.arange(97) * 4), (96, 211), np.float32),
    )
    settings = {"batch_size": 16, "normalize": False, "schedule": "constant", "rebuild_rows": 64}
    settings |= {"reshuffle_rows": 64, "learning_rate": 1 / 32, "b1": 0.5, "b2": 0.9, "eps": 1e-5, "seed": 7}
    model, _ = train(make_run(data, **settings, loss="softmax", label_weight_power=0.5, digits=5))

    key, adam = jax.random.key(7), jslide.RowAdam(1 / 32, b1=0.5, b2=0.9, eps=1e-5)
    sampler = jslide.SharedSampler(211, 160 - 64, 2, 8, jslide.SimHash(2, 5))
    encoder = jslide.SparseEncoder(67, [8], adam, rngs=key, dropout=0.2)
    head = jslide.SampledHead(211, 8, adam, rngs=key, sampler=sampler, loss=jslide.softmax_loss)
    optimizer = nnx.Optimizer(encoder, optax.adam(1 / 32, 0.5, 0.9, 1e-5), wrt=nnx.Param)

    @nnx.jit
    def step(encoder, optimizer, head, x, y):
        gradient = nnx.grad(lambda e, sums: head.loss(e.layers(sums), y), argnums=(0, 1), has_aux=True)
        (params_grad, sums_grad), update = gradient(encoder, encoder.table(x))
        optimizer.update(encoder, params_grad)
        encoder.table.update(encoder.table.gradient(x, sums_grad))
        head.update(update)

    order = np.concatenate([np.random.default_rng([7, epoch]).permutation(96) for epoch in range(3)])
    for number, rows in enumerate(order.reshape(-1, 16), 1):
        step(encoder, optimizer, head, jslide.SparseRows.from_padded(ids[rows], values[rows]), targets[rows])
        if number % 4 == 0:
            head.rebuild()

    found = {
        "input_table": encoder.table.weights,
        "label_table": head.table.weights,
        "bias_0": encoder.biases[0],
    }
    chex.assert_trees_all_equal({name: each[...] for name, each in found.items()}, stored.weights_of(model))


CONVOLUTION = """
import sys, jax, numpy as np, optax, jslide
from flax import nnx

class Pictures(nnx.Module):
    def __init__(self, rngs):
        self.convolution = nnx.Conv(1, 4, (3, 3), padding="VALID", rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.sources = jslide.RowTable(5, 16, jslide.RowAdam(0.01), rngs=rngs)

    def __call__(self, batch):
        x = self.dropout(nnx.relu(self.norm(self.convolution(batch["pixels"]))))
        return x.reshape(len(x), -1) + self.sources(batch["source"])

def fit(out, **options):
    rng, rngs, labels = np.random.default_rng(0), nnx.Rngs(0), np.arange(150) % 51
    pixels = np.float32(rng.normal(size=(51, 4, 4, 1))[labels] + 0.1 * rng.normal(size=(150, 4, 4, 1)))
    data, encoder = ({"pixels": pixels, "source": labels % 5}, labels), Pictures(rngs)
    sampler = jslide.SharedSampler(51, 24, 2, 8)
    head = jslide.SampledHead(51, 16, jslide.RowAdam(0.03), rngs=rngs, sampler=sampler)
    before = np.array(encoder.sources.weights[...])
    options = {"epochs": 12, "batch_size": 32, "valid": data, "patience": 0, "devices": 2} | options
    history = jslide.train_model(encoder, head, data, optax.adam(0.01), out=out, resume=bool(out), **options)
    return encoder, head, before, history
"""


@on_cpu
@pytest.mark.slow
def test_a_convolutional_encoder_trains_on_two_devices_and_resumes_after_a_kill(tmp_path):
    exec(CONVOLUTION, script := {})
    command = [sys.executable, "-c", CONVOLUTION + "fit(sys.argv[1], checkpoint_seconds=1e-6)", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ) as process:
        while max(checkpoint_numbers(tmp_path), default=0) < 7 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with pytest.raises(jslide.ConfigError, match="epochs = 12, and now 13"):
        script["fit"](tmp_path, epochs=13)

    encoder, head, before, history = script["fit"](tmp_path)
    *unbroken, _, whole = script["fit"](None)
    assert [line["loss"] for line in history] == [line["loss"] for line in whole]
    chex.assert_trees_all_equal(
        *(nnx.state(each, nnx.Not(nnx.RngState)) for each in ([encoder, head], unbroken))
    )
    assert history[-1]["valid_p@1"] > 90 and not checkpoint_numbers(tmp_path)
    assert [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == history
    for table in (head.table, encoder.sources):
        assert len(table.weights[...].sharding.device_set) == 2
    assert (np.asarray(encoder.sources.weights[...])[:5] != before).all()


class Tied(nnx.Module):
    def __init__(self, table):
        self.table = table

    def __call__(self, ids):
        return self.table(ids)


@pytest.mark.slow
def test_an_encoder_may_read_the_head_s_table_and_any_sampler_shards():
    sampler, words = jslide.LogUniformSampler(21, 8), np.arange(63) % 21
    head = jslide.SampledHead(21, 8, jslide.RowAdam(0.05), rngs=jax.random.key(0), sampler=sampler)
    history = jslide.train_model(
        Tied(head.table), head, (words, words), optax.sgd(0), devices=min(2, jax.device_count())
    )
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert head.top_k(head.table(words), 1)[0].ravel().tolist() == words.tolist()


def test_modules_that_were_stopped_are_still_whole(monkeypatch):
    head = jslide.SampledHead(21, 8, jslide.RowAdam(0.05), rngs=jax.random.key(0))
    monkeypatch.setattr("jslide.loop.report.Report.epoch", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        jslide.train_model(Tied(head.table), head, (np.arange(21), np.arange(21)), optax.sgd(0))
    assert head.table.state.get_value().count == 1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((np.arange(4), np.arange(5)), {}, "same number of rows"),
        ((np.arange(4), np.arange(4) / 2), {}, "must be ids"),
        ((np.arange(4), np.arange(4) + 18), {}, "from 0 to 20"),
        ((np.arange(4), np.full(4, -1)), {}, "some row must have a label"),
        ((np.arange(4), np.arange(4)), {"resume": True}, "resume needs out"),
        ((np.arange(4), np.arange(4)), {"epochs": 0}, "epochs must be"),
    ],
)
def test_misuse_is_named(data, options, message):
    head = jslide.SampledHead(21, 8, jslide.RowAdam(0.05), rngs=jax.random.key(0))
    with pytest.raises(jslide.InputError, match=message):
        jslide.train_model(Tied(head.table), head, data, optax.sgd(0), **options)
