"""Classifiers over huge label sets, trained with an LSH-sampled softmax.

The names in `__all__` are the public ones. Each is imported at its first use, so importing starts no JAX.
"""

from __future__ import annotations

import importlib
from typing import Any

_HOMES = {
    "errors": "ConfigError DataError DivergedError InputError ModelError",
    "data.loading": "read_xmc",
    "inference.model": "Model load",
    "estimator": "SlideClassifier micro_f1_scorer",
    "training.library": "train_model",
    "nn.encoder": "SparseEncoder",
    "nn.row_grad": "RowGrad",
    "nn.head": "SampledHead",
    "nn.row_table": "RowTable",
    "nn.losses": "LogitLoss Loss binary_loss decoupled_loss softmax_loss",
    "nn.arithmetic": "clip_by_global_norm global_norm",
    "nn.variables": "partition_specs",
    "inference.metrics": "ranking_metrics",
    "lsh.family": "HashFamily",
    "nn.scoring": "score",
    "nn.updates": "apply_rows merge_rows",
    "nn.row_adam": "RowAdam",
    "ops.sparse": "PAD SparseRows",
    "ops.backend": "use_backend",
    "lsh.active": "Active Sampler active_set",
    "lsh.shared": "SharedSampler",
    "lsh.mining": "mine_negatives",
    "lsh.full": "FullSampler",
    "lsh.unigram": "LogUniformSampler UnigramSampler",
    "lsh.checks": "check_sampler",
    "lsh.per_row": "PerRowSampler",
    "lsh.simhash": "SimHash",
    "lsh.wta": "DensifiedWTA WTA",
    "lsh.minhash": "MinHash",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'jslide' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jslide.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
