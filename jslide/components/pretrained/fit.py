"""Fine-tunes a pretrained encoder, once, through the usual loop and head."""

from __future__ import annotations

import copy
import functools
import logging
import math
import time
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

from jslide.components.pretrained.embedding import embed
from jslide.components.pretrained.encoder import SCALE
from jslide.components.pretrained.groups import draw_negatives, in_groups, similar_groups
from jslide.components.pretrained.hub import import_extra
from jslide.components.pretrained.plan import EncoderPlan
from jslide.components.pretrained.tokens import tokenizer_of
from jslide.components.pretrained.towers import Mined, TextTowers
from jslide.components.pretrained.transformer import Transformer
from jslide.data.dataset import Dataset
from jslide.errors import counted
from jslide.io.matrices import column_counts, padded_ids, unit
from jslide.loop import validation
from jslide.loop.engine import Engine, Schedule
from jslide.loop.feed import Examples
from jslide.loop.loop import Loop, Resumable
from jslide.loop.progress import Progress
from jslide.loop.report import Report
from jslide.lsh.mining import mine_negatives
from jslide.nn.head import SampledHead
from jslide.nn.label_index import LabelIndex
from jslide.nn.network import Network
from jslide.nn.row_adam import RowAdam
from jslide.nn.row_table import RowTable
from jslide.ops.processes import to_host

logger = logging.getLogger("jslide")

_DROPOUT = 0.1
_WARM_UP = 1 / 15  # of the steps
_FREE_ADAM = RowAdam(4e-3, b1=0.8, b2=0.99, eps=5e-5)
# At first, of the per-label embedding of a label with no text: short, so that it can turn quickly.
_FREE_LENGTH = 0.2
_MINED, _LEFT_OUT = 32, 16  # labels a row: near ones, of which its group may hold many, and true ones
_TIMED_ROWS = 32


class Finetuning:
    def __init__(self, plan: EncoderPlan) -> None:
        self.plan, self.config = plan, plan.config
        self._counts = column_counts(plan.labels[plan.rows])
        self._has_text = np.diff(plan.label_tokens.indptr) > 0
        self._is_known = np.zeros_like(self._has_text)  # the base's vector says more than the label's text
        if plan.base:
            old = len(plan.base.counts)
            self._is_known[:old] = (plan.base.counts > 0) | ~self._has_text[:old]
        self._latest: tuple[int, np.ndarray] | None = None  # a step count, and the labels' vectors at it
        self._pretrained = Transformer.of(*plan.pretrained[:2], plan.shards.mesh)
        if jax.default_backend() == "cpu":
            for package in ("onnx", "onnxruntime"):  # now, and not once the training is done
                import_extra(package)
            self._say_how_long()

    def frozen(self) -> dict[str, np.ndarray]:
        """The weights as they are, and for each label the sum of its text's direction and of its rows'."""
        vectors = embed(self._pretrained, self.plan.label_tokens) + self._centroids(self._counts > 0)
        if base := self.plan.base:
            is_kept = self._is_known & (self._counts == 0)
            vectors[is_kept] = base.label_directions(len(vectors))[is_kept]
        return self.plan.pretrained.weights | {"label_table": vectors}

    def train(
        self, examples: Examples, valid: Examples | None, report: Report, resumable: Resumable
    ) -> tuple[dict[str, np.ndarray], Progress]:
        """The same, fine-tuned. `examples` have the rows' weights and exclusions."""
        began = time.perf_counter()
        plan, config = self.plan, self.config
        inputs = plan.tokens[plan.rows], np.arange(len(plan.rows), dtype=np.int32)
        data = examples.take(plan.rows)._replace(inputs=inputs)
        schedule = Schedule(config.encoder_epochs or 0, plan.batch_size, 1.0, config.schedule, config.seed)
        adam, words_adam = _optimizers(config.encoder_learning_rate, math.ceil(_WARM_UP * plan.steps))
        network = self._network(words_adam)
        logger.info(
            f"Fine-tuning {config.encoder} on {counted(len(plan.rows), 'row')}, batch {plan.batch_size}, "
            f"{f'{plan.negatives:,} negatives' if plan.samples else 'all labels'} a step."
        )
        loop = Loop(
            Engine(network, adam, data, schedule, resident=config.data_on_device is not False),
            lambda _: network,
            report,
            resumable,
            began,
            valid=valid,
            score=self._score,
            before_epoch=functools.partial(self._mine, data) if plan.mines else None,
            groups=_mined_groups if plan.groups_rows else None,
        )
        towers, self._latest = loop.run().encoder, None
        weights = {
            name: to_host(x)[: len(plan.pretrained.weights[name])]
            for name, x in towers.transformer.weights().items()
        }
        return weights | {"label_table": self._label_vectors(towers)}, loop.progress

    def with_tokens(self, examples: Examples, data: Dataset) -> Examples:
        """For validation: `examples`, with the tokens of `data` as their inputs."""
        return examples._replace(inputs=(tokenizer_of(self.plan.pretrained).encode(data.texts or ())[0],))

    def _network(self, words_adam: RowAdam) -> Network:
        plan, key = self.plan, jax.random.key(self.config.seed)
        common: dict[str, Any] = {"rngs": key, "mesh": plan.shards.mesh}
        sizes = (len(self._counts), plan.pretrained.config["width"])
        none = np.full(len(plan.rows), -1, np.int32)
        mined = Mined(
            none[:, None].repeat(plan.mined_a_row, 1), in_groups(none) if plan.groups_rows else None
        )
        weights = copy.deepcopy(plan.pretrained.weights)  # which the steps will take away
        transformer = Transformer.of(plan.pretrained.config, weights, plan.shards.mesh, words_adam)
        free_rows = RowTable(*sizes, _FREE_ADAM, init_scale=0, **common)
        free_rows.load(self._first_embeddings())
        labels = plan.label_tokens, self._is_known | (self._counts > 0), mined if plan.mines else None
        towers = TextTowers(transformer, free_rows, *labels, plan.sizes, _DROPOUT, key)
        common |= {
            "sampler": plan.sampler,
            "scale": SCALE,
            "label_weight_power": self.config.label_weight_power,
        }
        return Network(towers, SampledHead(*sizes, None, label_vectors="encoder", **common))

    def _first_embeddings(self) -> np.ndarray:
        """Per label. With its text's direction, that of a base's label adds up to its old vector."""
        vectors = _FREE_LENGTH * self._centroids(~self._has_text)
        if base := self.plan.base:
            old = base.label_directions(len(vectors))
            known = np.flatnonzero(self._is_known & old.any(axis=1))
            vectors[known] = old[known] - embed(self._pretrained, self.plan.label_tokens[known])
        return vectors

    def _centroids(self, wanted: np.ndarray) -> np.ndarray:
        """The mean direction of each `wanted` label's rows, and zeros for the others."""
        labels = self.plan.labels[self.plan.rows].multiply(wanted[None]).tocsr()
        used = np.flatnonzero(labels @ np.ones(labels.shape[1]))
        vectors = embed(self._pretrained, self.plan.tokens[self.plan.rows[used]])
        return unit(labels[used].T @ vectors).astype(np.float32)

    def _for_scoring(self, towers: TextTowers) -> Transformer:
        """With no optimizer, so that it shares its programs with the model's."""
        return Transformer.of(
            self.plan.pretrained.config, towers.transformer.weights(), self.plan.shards.mesh
        )

    def _label_vectors(self, towers: TextTowers) -> np.ndarray:
        steps = int(towers.free_rows.steps)
        if self._latest is None or self._latest[0] != steps:
            free = to_host(towers.free_rows.weights.get_value())[: len(self._counts)]
            self._latest = steps, embed(self._for_scoring(towers), self.plan.label_tokens) + free
        return self._latest[1]

    def _score(self, network: Network, data: Examples) -> dict[str, Any]:
        shards, vectors = self.plan.shards, embed(self._for_scoring(network.encoder), data.inputs[0])
        labels = shards.put(self._label_vectors(network.encoder), shards.split)
        index = LabelIndex.of(labels, None, SCALE, len(self._counts), shards)
        return validation.score_with(lambda hidden: hidden, index, data._replace(inputs=vectors))

    def _mine(self, data: Examples, network: Network) -> None:
        """Gives each row some of its nearest wrong labels, and similar rows to share its batch.

        Should such a label be a true one, the loss knows it.
        """
        towers, true = network.encoder, padded_ids(data.labels, _LEFT_OUT)
        left_out = true if data.exclude is None else np.hstack([true, data.exclude])
        rng = np.random.default_rng([self.config.seed, int(towers.free_rows.steps)])
        vectors, key = embed(self._for_scoring(towers), data.inputs[0]), jax.random.key(rng.integers(1 << 31))
        nearest = mine_negatives(
            vectors, self._label_vectors(towers), left_out, _MINED, method=self.config.mining, key=key
        )
        groups = similar_groups(vectors, rng) if self.plan.groups_rows else np.arange(len(true))[:, None]
        drawn = draw_negatives(np.asarray(nearest), true, groups, self.plan.mined_a_row, rng)
        mined = Mined(drawn, groups if self.plan.groups_rows else None)
        if jax.process_count() > 1:  # a GPU fills a full bucket in no fixed order
            mined = multihost_utils.broadcast_one_to_all(mined)
        towers.mined.set_value(jax.tree.map(self.plan.shards.put, mined))

    def _say_how_long(self) -> None:
        plan = self.plan
        sample = (plan.tokens if plan.tokens.nnz else plan.label_tokens)[:_TIMED_ROWS]
        embed(self._pretrained, sample)  # compiles
        began = time.perf_counter()
        embed(self._pretrained, sample)
        tokens = plan.tokens.nnz + plan.label_tokens.nnz
        if self.config.finetune:  # a step costs about three passes forward
            each_epoch = plan.label_tokens.nnz + plan.tokens.nnz * plan.mines
            tokens += 3 * plan.steps * plan.step_tokens + (self.config.encoder_epochs or 0) * each_epoch
        minutes = math.ceil(tokens * (time.perf_counter() - began) / max(sample.nnz, 1) / 60)
        advice = " A GPU is far faster, and so is finetune=false." * (self.config.finetune and minutes > 5)
        logger.info(f"On this CPU, the encoder will take about {counted(minutes, 'minute')}.{advice}")


def _mined_groups(network: Network) -> np.ndarray:
    return to_host(network.encoder.mined.get_value().groups)


@functools.cache  # so that like runs share their programs
def _optimizers(rate: float, warm_up_steps: int) -> tuple[optax.GradientTransformation, RowAdam]:
    schedule = optax.linear_schedule(0, rate, warm_up_steps)
    return optax.adam(schedule), RowAdam(schedule)
