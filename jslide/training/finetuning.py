"""Fine-tunes a pretrained encoder, once, through the usual loop and head."""

from __future__ import annotations

import copy
import functools
import logging
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.errors import counted
from jslide.inference.device.backend import DeviceBackend
from jslide.inference.device.embedding import embed
from jslide.inference.signals.pretrained import text_head_part
from jslide.inference.signals.protocol import leading_ids
from jslide.io.matrices import column_counts, unit
from jslide.lsh.mining import mine_negatives
from jslide.nn.head import SampledHead
from jslide.nn.network import Network, module_of
from jslide.nn.row_adam import RowAdam
from jslide.nn.row_table import RowTable
from jslide.nn.text_towers import Mined, TextTowers
from jslide.nn.transformer import Transformer
from jslide.ops.processes import to_host
from jslide.saved.parts import Part
from jslide.saved.transformer import tokenizer_of, tokenizer_part, transformer_part
from jslide.training import validation
from jslide.training.encoder_plan import EncoderPlan
from jslide.training.engine import Engine
from jslide.training.feed import Examples
from jslide.training.groups import draw_negatives, in_groups, similar_groups
from jslide.training.loop import Loop, Task
from jslide.training.progress import Progress
from jslide.training.report import Report

logger = logging.getLogger("jslide")

_SCALE, _DROPOUT = 16.0, 0.1
_WARM_UP = 1 / 15  # of the steps
_FREE_ADAM = RowAdam(4e-3, b1=0.8, b2=0.99, eps=5e-5)
_FREE_LENGTH = 0.2  # at first, of the free row of a label with no text: short, so that it can turn quickly
_MINED, _LEFT_OUT = 32, 16  # labels a row: near ones, of which its group may hold many, and true ones
_TIMED_ROWS = 32


class Tuned(NamedTuple):
    """What the stage leaves for the rest of the run."""

    parts: list[Part]  # the transformer, its head and its tokenizer, on the host
    arrays: dict[str, np.ndarray]  # from which `finish` makes those again
    row_vectors: Any  # of every training row; None where there is no ranker to need them
    progress: Progress


class Finetuning:
    def __init__(self, plan: EncoderPlan) -> None:
        self.plan, self.config = plan, plan.config
        self._counts = column_counts(plan.labels[plan.rows])
        self._has_text = np.diff(plan.label_tokens.indptr) > 0
        self._latest: tuple[int, np.ndarray] | None = None  # a step count, and the labels' vectors at it
        self._pretrained = module_of(transformer_part(plan.pretrained), plan.shards.mesh)
        if jax.default_backend() == "cpu":
            self._say_how_long()

    def frozen(self) -> dict[str, np.ndarray]:
        """The weights as they are, and for each label the sum of its text's direction and of its rows'."""
        vectors = embed(self._pretrained, self.plan.label_tokens) + self._centroids(self._counts > 0)
        return self.plan.pretrained.weights | {"label_table": vectors}

    def train(
        self,
        examples: Examples,
        valid: Examples | None,
        report: Report,
        began: float,
        options: dict[str, Any],
    ) -> tuple[dict[str, np.ndarray], Progress]:
        """The same, fine-tuned. `examples` have the weights and exclusions, and `options` are for `Task`."""
        plan, config = self.plan, self.config
        inputs = plan.tokens[plan.rows], np.arange(len(plan.rows), dtype=np.int32)
        data = examples.take(plan.rows)._replace(inputs=inputs)
        settings = {"epochs": config.encoder_epochs, "batch_size": plan.batch_size, "learning_rate": 1}
        settings |= {key: getattr(config, key) for key in ("seed", "schedule", "checkpoint_seconds")}
        adam, words_adam = _optimizers(config.encoder_learning_rate, math.ceil(_WARM_UP * plan.steps))
        network, own = self._network(words_adam), Config.from_settings(settings)
        logger.info(
            f"Fine-tuning {config.encoder} on {counted(len(plan.rows), 'row')}, batch {plan.batch_size}, "
            f"{f'{plan.negatives:,} negatives' if plan.samples else 'all labels'} a step."
        )
        engine = Engine(network, adam, data, own, resident=config.data_on_device is not False)
        task = Task(
            own,
            lambda _: network,
            data,
            valid=valid,
            score=self._score,
            before_epoch=functools.partial(self._mine, data) if plan.mines else None,
            groups=_mined_groups if plan.groups_rows else None,
            **options,
        )
        loop = Loop(task, engine, report, began)
        towers, self._latest = loop.run().encoder, None
        part = towers.transformer.to_part()
        weights = {name: to_host(array)[: part.shape(name)[0]] for name, array in part.arrays.items()}
        return weights | {"label_table": self._label_vectors(towers)}, loop.progress

    def finish(self, arrays: dict[str, np.ndarray], progress: Progress, embeds_rows: bool) -> Tuned:
        """`arrays` are those of `frozen` or `train`."""
        weights = {name: arrays[name] for name in self.plan.pretrained.weights}
        transformer = transformer_part(self.plan.pretrained._replace(weights=weights))
        parts = [
            transformer,
            text_head_part(arrays["label_table"], _SCALE, self._counts),
            tokenizer_part(self.plan.pretrained),
        ]
        rows = embed(module_of(transformer, self.plan.shards.mesh), self.plan.tokens) if embeds_rows else None
        return Tuned(parts, arrays, rows, progress)

    def with_tokens(self, examples: Examples, data: Dataset) -> Examples:
        """For validation: `examples`, with the tokens of `data` as their inputs."""
        return examples._replace(inputs=(tokenizer_of(self.plan.pretrained).encode(data.texts or ())[0],))

    def _network(self, words_adam: RowAdam) -> Network:
        plan, part, key = self.plan, transformer_part(self.plan.pretrained), jax.random.key(self.config.seed)
        common: dict[str, Any] = {"rngs": key, "mesh": plan.shards.mesh}
        sizes, none = (len(self._counts), part.config["width"]), np.full(len(plan.rows), -1, np.int32)
        mined = Mined(
            none[:, None].repeat(plan.mined_a_row, 1), in_groups(none) if plan.groups_rows else None
        )
        transformer = Transformer(**part.config, optimizer=words_adam, **common)
        transformer.load_part(copy.deepcopy(part))  # which the steps will take away
        free_rows = RowTable(*sizes, _FREE_ADAM, init_scale=0, **common)
        free_rows.load(_FREE_LENGTH * self._centroids(~self._has_text))
        labels = plan.label_tokens, self._counts > 0, mined if plan.mines else None
        towers = TextTowers(transformer, free_rows, *labels, plan.sizes, _DROPOUT, key)
        common |= {
            "sampler": plan.sampler,
            "scale": _SCALE,
            "label_weight_power": self.config.label_weight_power,
        }
        return Network(towers, SampledHead(*sizes, None, label_vectors="encoder", **common))

    def _centroids(self, wanted: np.ndarray) -> np.ndarray:
        """The mean direction of each `wanted` label's rows, and zeros for the others."""
        labels = self.plan.labels[self.plan.rows].multiply(wanted[None]).tocsr()
        used = np.flatnonzero(labels @ np.ones(labels.shape[1]))
        vectors = embed(self._pretrained, self.plan.tokens[self.plan.rows[used]])
        return unit(labels[used].T @ vectors).astype(np.float32)

    def _for_scoring(self, towers: TextTowers) -> Transformer:
        """With no optimizer, so that it shares its programs with the model's."""
        return module_of(towers.transformer.to_part(), self.plan.shards.mesh)

    def _label_vectors(self, towers: TextTowers) -> np.ndarray:
        steps = int(towers.free_rows.steps)
        if self._latest is None or self._latest[0] != steps:
            free = to_host(towers.free_rows.weights.get_value())[: len(self._counts)]
            self._latest = steps, embed(self._for_scoring(towers), self.plan.label_tokens) + free
        return self._latest[1]

    def _score(self, network: Network, data: Examples) -> dict[str, Any]:
        head = text_head_part(self._label_vectors(network.encoder), _SCALE, self._counts)
        vectors = embed(self._for_scoring(network.encoder), data.inputs[0])
        return validation.score_with(
            DeviceBackend.over(head, self.plan.shards.mesh), data._replace(inputs=vectors)
        )

    def _mine(self, data: Examples, network: Network) -> None:
        """Gives each row some of its nearest wrong labels, and similar rows to share its batch.

        Should such a label be a true one, the loss knows it.
        """
        towers, true = network.encoder, leading_ids(data.labels, _LEFT_OUT)
        left_out = true if data.exclude is None else np.hstack([true, data.exclude])
        rng = np.random.default_rng([self.config.seed, int(towers.free_rows.steps)])
        vectors, key = embed(self._for_scoring(towers), data.inputs[0]), jax.random.key(rng.integers(1 << 31))
        nearest = mine_negatives(
            vectors, self._label_vectors(towers), left_out, _MINED, method=self.config.mining, key=key
        )
        groups = similar_groups(vectors, rng) if self.plan.groups_rows else np.arange(len(true))[:, None]
        drawn = draw_negatives(np.asarray(nearest), true, groups, self.plan.mined_a_row, rng)
        mined = Mined(drawn, groups if self.plan.groups_rows else None)
        if jax.process_count() > 1:  # a card fills a full bucket in no fixed order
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
        advice = " A card is far faster, and so is finetune=false." * (self.config.finetune and minutes > 5)
        logger.info(f"On this CPU, the encoder will take about {counted(minutes, 'minute')}.{advice}")


def _mined_groups(network: Network) -> np.ndarray:
    return to_host(network.encoder.mined.get_value().groups)


@functools.cache  # so that like runs share their programs
def _optimizers(rate: float, warm_up_steps: int) -> tuple[optax.GradientTransformation, RowAdam]:
    schedule = optax.linear_schedule(0, rate, warm_up_steps)
    return optax.adam(schedule), RowAdam(schedule)
