"""The table from each op to its kernel, for each back end."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jslide.ops.backend import current_backend

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TRITON = {
    "assemble": "jslide.ops.triton.assemble:assemble",
    "attention": "jslide.ops.triton.attention:attend",
    "best_distinct": "jslide.ops.triton.top_k:best_distinct",
    "bounded_softmax": "jslide.ops.triton.softmax:bounded_softmax",
    "byte_dots": "jslide.ops.triton.byte_dots:dots",
    "embed": "jslide.ops.triton.embedding:embed",
    "fill_buckets": "jslide.ops.triton.buckets:fill_buckets",
    "first_indices": "jslide.ops.triton.duplicates:first_indices",
    "gather_dot": "jslide.ops.triton.gather_dot:dots",
    "gather_dot_grads": "jslide.ops.triton.gather_dot:grads",
    "gather_rows": "jslide.ops.triton.gather:gather_rows",
    "minhash_codes": "jslide.ops.triton.minhash:codes",
    "negatives_logsumexp": "jslide.ops.triton.chunked_softmax:logsumexp",
    "negatives_softmax": "jslide.ops.triton.chunked_softmax:softmax",
    "product": "jslide.ops.triton.product:product",
    "sign_codes": "jslide.ops.triton.signs:sign_codes",
    "sum_by_id": "jslide.ops.triton.embedding:sum_by_id",
    "top_k": "jslide.ops.triton.top_k:best_labels",
    "update_rows": "jslide.ops.triton.update:update_rows",
    "wta_codes": "jslide.ops.triton.wta:codes",
}
KERNELS = {"pallas": _TRITON, "interpret": _TRITON}


def op(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Marks the XLA version of an op. Any other back end must have a kernel for it: none falls back."""

    def decorate(xla: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(xla)
        def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            backend = current_backend()
            return (xla if backend == "xla" else pkgutil.resolve_name(KERNELS[backend][name]))(
                *args, **kwargs
            )

        return run

    return decorate
