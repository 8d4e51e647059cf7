import chex
import jax
import numpy as np
import pytest
from flax import nnx
from scipy import sparse

from jslide.components.network.architecture import Architecture
from jslide.data.dataset import Dataset
from jslide.loop import feed
from jslide.loop.feed import Examples
from jslide.loop.step import Trainer
from jslide.ops.backend import supports_pallas, use_backend
from jslide.ops.shards import ONE_SHARD
from jslide.training.defaults import resolve

RATES = (0.03, 0.01)


def run(engine, rows, epochs=1):
    sizes = []
    for epoch in range(epochs):
        sizes += engine.run_epoch(rows, epoch, RATES, rows_seen=sum(sizes))
    return sizes


def weights_now(engine):
    encoder, head = engine.network.encoder, engine.network.head
    weights = {
        "input_table": encoder.table.weights,
        "label_table": head.table.weights,
        "bias": encoder.biases[0],
    }
    return {name: np.array(weight[...]) for name, weight in weights.items()}


def test_the_step_is_compiled_once_for_short_batches_rebuilds_and_epochs(
    make_run, data, started, monkeypatch
):
    engine = started(make_run())
    engine.launches[1].result()
    monkeypatch.setattr(Trainer, "step", pytest.fail)
    first_tables = np.array(engine.network.head._tables.get_value().slots)
    sizes = run(engine, np.arange(data.labels.shape[0]), epochs=2)
    assert sum(sizes) == 2 * data.labels.shape[0] and len(set(sizes)) > 1
    assert engine.steps == len(sizes)
    assert not np.array_equal(engine.network.head._tables.get_value().slots, first_tables)
    started(make_run(seed=1, epochs=9, learning_rate=0.5)).launches[1].result()  # nor again, for such a run


def test_several_steps_a_launch_train_as_single_ones_do(make_run, data, started, monkeypatch):
    job, rows = make_run(rebuild_rows=140), np.arange(data.labels.shape[0])
    singly = started(job)
    steps = run(singly, rows, epochs=2)
    monkeypatch.setattr("jslide.loop.engine.launch_steps", lambda *_: 2)
    together = started(job)
    together.launches[2].result()
    launches = run(together, rows, epochs=2)
    assert sum(launches) == sum(steps) and len(steps) / 2 < len(launches) < 0.7 * len(steps)
    chex.assert_trees_all_close(weights_now(together), weights_now(singly), atol=2e-3)


def test_a_step_changes_only_the_rows_that_it_touches_and_reuses_their_memory(make_run, data, started):
    engine = started(make_run())
    before, old = weights_now(engine), engine.network
    run(engine, np.arange(2))
    changed = {
        name: np.flatnonzero((w != before[name]).any(axis=-1)) for name, w in weights_now(engine).items()
    }
    np.testing.assert_array_equal(changed["input_table"], np.unique(data.features[:2].indices))
    assert set(data.labels[:2].indices) < set(changed["label_table"])
    assert len(changed["label_table"]) <= 160 < data.labels.shape[1]
    assert old.head.table.weights.get_value().is_deleted()


def test_streamed_data_trains_as_resident_data_does(make_run, data, started, monkeypatch):
    monkeypatch.setattr(feed, "_SEGMENT_ENTRIES", 2000)  # several segments an epoch
    resident, streamed = (started(make_run(data_on_device=choice)) for choice in (True, False))
    for engine in (resident, streamed):
        run(engine, np.arange(data.labels.shape[0]), epochs=2)
    chex.assert_trees_all_close(weights_now(resident), weights_now(streamed), atol=1e-4)


@pytest.mark.parametrize("guess", [(0, 0), (1, 0), (0, 2)])
def test_an_epoch_trains_alike_whatever_was_prepared(make_run, data, started, guess):
    rows = np.arange(data.labels.shape[0])
    plain, prepared, other_rows = (started(make_run()) for _ in range(3))
    prepared.prepare_epoch(rows, *guess)
    other_rows.prepare_epoch(rows[:50], *guess)
    for engine in (plain, prepared, other_rows):
        assert sum(run(engine, rows)) == len(rows)
    chex.assert_trees_all_close(*map(weights_now, (plain, prepared, other_rows)), atol=1e-4)


def test_every_feature_of_a_very_long_row_is_trained(make_run, data, started):
    long_row = np.zeros((data.labels.shape[0], 3000), np.float32)
    long_row[7] = 1
    engine = started(make_run(Dataset(sparse.hstack([data.features, long_row], "csr"), data.labels)))
    before = weights_now(engine)["input_table"]
    run(engine, np.arange(data.labels.shape[0]))
    assert (weights_now(engine)["input_table"] != before)[-3000:].any(axis=1).all()


def test_the_kernels_train_as_xla_does(make_run, started):
    job = make_run(tables=0, eps=1e-2)  # the kernel fills a bucket in another order
    with use_backend("xla"):
        expected = started(job)
    with use_backend("pallas" if supports_pallas() else "interpret"):
        found = started(job)
    assert found.backend != expected.backend
    for engine in (expected, found):
        run(engine, np.arange(50))
    for name, weight in weights_now(expected).items():  # on a GPU, both round their products to bfloat16
        assert np.linalg.norm(weights_now(found)[name] - weight) < 0.01 * np.linalg.norm(weight)
    np.testing.assert_allclose(found.get()[1].loss, expected.get()[1].loss, rtol=1e-2)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hidden": [24, 8], "activation": "relu", "head": "dot", "output_bias": True, "loss": "decoupled"},
        {
            "weights_dtype": "bfloat16",
            "second_moment": "row",
            "b1": 0,
            "input_dropout": 0.1,
            "hash": "minhash",
        },
        {"sampler": "per_row", "hash": "wta", "min_active_labels": 30},
    ],
)
def test_the_whole_step_and_the_rebuild_lower_for_cuda(make_run, lower_for_cuda, settings):
    run = make_run(**settings)
    architecture = Architecture.of(resolve(run.config, run.data), run.data)
    examples = Examples(run.data.features, run.data.labels)
    network, layout = architecture.shapes(), feed.BatchLayout.of(examples, 23)
    feeder = feed.Feeder(layout, examples, ONE_SHARD, 0, True)
    trainer = Trainer(nnx.graphdef(network), architecture.optimizer(), layout)
    epoch = feeder.shuffle(np.arange(5), 0)
    fed = feeder.timed(feeder.feed(epoch, range(1)), epoch, 0, RATES)
    state, totals, sampler = jax.eval_shape(trainer.start, network)

    def both(state, totals, sampler, fed):
        return trainer.step(state, totals, trainer.rebuild(state, sampler, False), fed)

    assert lower_for_cuda(both, state, totals, sampler, fed) >= 8
