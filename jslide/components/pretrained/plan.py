"""What a pretrained encoder is to learn from, and the sizes and settings with which it does."""

from __future__ import annotations

import dataclasses
import logging
import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from jslide.components.pretrained.encoder import PretrainedEncoder
from jslide.components.pretrained.files import Pretrained, read_pretrained
from jslide.components.pretrained.forward import Architecture
from jslide.components.pretrained.tokens import tokenizer_of
from jslide.components.pretrained.towers import Sizes
from jslide.components.pretrained.transformer import activation_bytes
from jslide.config.keys import PREFIX_KEYS, Config
from jslide.data.batches import batch_capacity
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError, counted
from jslide.io.matrices import column_counts, row_sizes, stacked
from jslide.loop import memory
from jslide.lsh.active import Sampler
from jslide.lsh.full import FullSampler
from jslide.lsh.shared import SharedSampler
from jslide.ops.shards import Shards, make_mesh

logger = logging.getLogger("jslide")

_TUNED_TOKENS, _FROZEN_TOKENS = 128, 512  # a row's start says most, and a step's cost grows with the rest
_BATCH_SIZE, _EPOCHS, _LEAST_STEPS, _RATE = 256, 6, 60, 3e-4
_USUAL_WIDTH = 384  # for that rate. Wider encoders are commonly tuned at a few times 1e-5
_NEGATIVES_A_ROW, _FREE_NEGATIVES = 2, 8192  # a step has the first if each costs a pass of the encoder
_COPIES = 5  # of the weights: they, their gradient, two moments, and the best so far
_SPARE = 1.1  # room for active labels whose texts are longer than usual


@dataclass(frozen=True)
class EncoderPlan:
    config: Config  # the run's, with the encoder's keys resolved
    pretrained: Pretrained
    tokens: csr_matrix  # of every training row
    label_tokens: csr_matrix  # empty for a label with no text
    labels: csr_matrix  # of every training row
    rows: np.ndarray  # those that the encoder learns from
    base: PretrainedEncoder | None  # to start from, in place of `config.encoder`. Its labels are the first

    @classmethod
    def of(
        cls, config: Config, data: Dataset, rows: np.ndarray, base: PretrainedEncoder | None = None
    ) -> EncoderPlan:
        """Raises if not even the smallest batch fits."""
        assert config.encoder and data.texts is not None
        pretrained = base.pretrained() if base else read_pretrained(config.encoder)
        own, tunes = pretrained.config["max_tokens"], config.finetune and len(rows) > 0
        most = config.max_tokens or min(own, _TUNED_TOKENS if tunes else _FROZEN_TOKENS)
        prefixes = {key: text for key in PREFIX_KEYS if (text := getattr(config, key)) is not None}
        if most > (room := pretrained.config["positions"] - pretrained.config["position_offset"]):
            raise ConfigError(f"max_tokens is {most}, but this encoder has room for {room}. Lower it.")
        pretrained = pretrained._replace(config=pretrained.config | prefixes | {"max_tokens": most})
        prefixes = {key: pretrained.config[key] for key in PREFIX_KEYS}
        if any(prefixes.values()):
            logger.info(
                "The encoder's query_prefix is {!r}, and its label_prefix {!r}.".format(*prefixes.values())
            )
        tokens, cut = tokenizer_of(pretrained).encode(data.texts)
        label_texts = data.label_texts or [""] * data.labels.shape[1]
        label_tokens, labels_cut = tokenizer_of(pretrained, "label").encode(label_texts)
        if base and base.label_tokens is not None:
            label_tokens = _filled(label_tokens, base.label_tokens.matrix(label_tokens.shape[1]))
        share = 100 * cut / max(len(data.texts), 1)
        logger.info(
            f"The encoder reads {counted(most, 'token')} of a text (max_tokens), which cuts {share:.1f}% of "
            f"the rows and {labels_cut / len(label_texts):.1%} of the labels."
        )
        config = dataclasses.replace(config, max_tokens=most, finetune=tunes, **prefixes)
        plan = cls(config, pretrained, tokens, label_tokens, data.labels, rows, base)
        return plan._with_schedule() if tunes else plan

    @property
    def shards(self) -> Shards:
        return Shards.along(make_mesh(self.config.devices))

    @property
    def batch_size(self) -> int:
        return min(self.config.encoder_batch_size or 1, len(self.rows))

    @property
    def steps(self) -> int:
        return (self.config.encoder_epochs or 0) * math.ceil(len(self.rows) / self.batch_size)

    @property
    def negatives(self) -> int:
        """Of a step, mined or drawn."""
        return max(_NEGATIVES_A_ROW * self.batch_size, 64) if self.label_tokens.nnz else _FREE_NEGATIVES

    @property
    def samples(self) -> bool:
        """Whether a step leaves any label out."""
        return self.negatives + self._capacity(self.labels) < self.labels.shape[1]

    @property
    def mines(self) -> bool:
        return self.samples and self.config.mining != "none"

    @property
    def mined_a_row(self) -> int:
        return self.mines * (_NEGATIVES_A_ROW if self.label_tokens.nnz else 1)

    @property
    def groups_rows(self) -> bool:
        """Whether similar rows share a batch. That pays where most of a step's labels are its own rows'."""
        return self.mines and self.label_tokens.nnz > 0

    @property
    def sampler(self) -> Sampler:
        """Draws what is not mined, uniformly. A sampler must draw at least one."""
        labels, has_text = self.labels.shape[1], self.label_tokens.nnz > 0
        drawn = max(self.negatives - self.batch_size * self.mined_a_row * has_text, 1)
        return (
            SharedSampler(labels, drawn, tables=0, weighted=not has_text)
            if self.samples
            else FullSampler(labels)
        )

    @property
    def slots(self) -> int:
        """About how many labels a step encodes."""
        labels = self.labels.shape[1]
        return self.negatives + self._capacity(self.labels) + 32 if self.samples else labels + 16

    @property
    def sizes(self) -> Sizes:
        lengths, counts = np.diff(self.label_tokens.indptr), column_counts(self.labels)
        usual = max(lengths.mean(), lengths @ counts / counts.sum())
        capacity = math.ceil(max(_SPARE * usual, 4) * self.slots / 64) * 64
        # Attention pads every label to the longest, so in training the longest hundredth lose their ends.
        longest = math.ceil(np.quantile(lengths[lengths > 0], 0.99)) if lengths.any() else 0
        return Sizes(max(int(np.diff(self.tokens.indptr).max()), 1), longest, capacity)

    @property
    def step_tokens(self) -> int:
        sizes = self.sizes
        return self._capacity(self.tokens) + sizes.label_capacity * bool(sizes.longest_label)

    @property
    def model_bytes(self) -> int:
        weights = sum(array.nbytes for array in self.pretrained.weights.values())
        return weights + 4 * self.pretrained.config["width"] * self.labels.shape[1]

    def _capacity(self, matrix: csr_matrix) -> int:
        return batch_capacity(np.diff(matrix.indptr)[self.rows], self.batch_size)

    def _with_schedule(self) -> EncoderPlan:
        """Unless it was given, the batch is halved until it fits."""
        config = self.config
        usual = config.batch_size or min(_BATCH_SIZE, 1 << max(len(self.rows) // 64, 16).bit_length() - 1)
        plan = self._with(encoder_batch_size=config.encoder_batch_size or usual)
        free = memory.free_bytes(self.shards, plan._needed_bytes())
        while (needed := plan._needed_bytes()) > free:
            if config.encoder_batch_size or plan.batch_size == 1:
                raise ConfigError(
                    f"fine-tuning {config.encoder} in batches of {plan.batch_size} needs about "
                    f"{needed / 1e9:.1f} GB a device, and {free / 1e9:.1f} GB is free. Lower "
                    "encoder_batch_size or max_tokens, choose a smaller encoder, or set finetune=false."
                )
            plan = self._with(encoder_batch_size=plan.batch_size // 2)
        epochs = max(_EPOCHS, math.ceil(_LEAST_STEPS * plan.batch_size / len(self.rows)))
        rate = _RATE * min(plan.batch_size / _BATCH_SIZE, 1) ** 0.5
        rate *= min(_USUAL_WIDTH / self.pretrained.config["width"], 1) ** 2
        return plan._with(
            encoder_epochs=config.encoder_epochs or config.epochs or epochs,
            encoder_learning_rate=config.encoder_learning_rate or float(f"{rate:.2g}"),
        )

    def _with(self, **settings: float) -> EncoderPlan:
        return dataclasses.replace(self, config=Config.from_stored(self.config.settings() | settings))

    def _needed_bytes(self) -> int:
        """On one device."""
        config, sizes, count = self.pretrained.config, self.sizes, self.shards.count
        slots = self.batch_size * sizes.longest_row + self.slots * sizes.longest_label
        each = activation_bytes(Architecture.of(config), max(sizes[:2]), slots / self.step_tokens)
        weights = sum(array.nbytes for array in self.pretrained.weights.values())
        free_rows = 4 * config["width"] * self.labels.shape[1]
        return _COPIES * (weights + free_rows // count) + self.step_tokens * each // count


def _filled(tokens: csr_matrix, earlier: csr_matrix) -> csr_matrix:
    """A label that is given no text keeps the one that it had."""
    labels = np.arange(tokens.shape[0])
    is_kept = (row_sizes(tokens) == 0) & (labels < earlier.shape[0])
    return stacked([tokens, earlier])[labels + len(labels) * is_kept]
