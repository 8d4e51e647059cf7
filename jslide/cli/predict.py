"""The predict command: the best labels of each row, printed as the rows arrive."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.cli.model_options import chosen_threshold, count, make_parser, open_request, start_model
from jslide.data.sources import read_exclusions, stream_rows
from jslide.errors import DataError, counted
from jslide.io.matrices import make_csr
from jslide.io.streams import is_regular
from jslide.io.writers import FORMATS, PredictionWriter

_MOST_PREDICTIONS = 1 << 20  # rows times k, held at once
_USUAL_K = 5


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(
        "predict",
        "Print one record for each row of FILE: its best labels, best first, each with its score. "
        "A score is the log-odds that the label is right, if the model has a ranker.",
        "rows in any format that training takes, with or without labels, or lines of plain text",
        "how FILE is read, as in id_column=sku; or neighbours and ranker (default: as in training)",
    )
    parser.add_argument(
        "--top-k", type=count, metavar="K", help="labels a row (default 5, or all that are selected)"
    )
    parser.add_argument("--probabilities", action="store_true", help="print them in place of the scores")
    parser.add_argument("--format", choices=FORMATS, default="pairs", help="of the output (default pairs)")
    arguments = parser.parse_args(argv)
    request = open_request(arguments)
    schema = request.saved.schema
    exclusions = None if arguments.filter is None else read_exclusions(arguments.filter, schema)
    blocks = stream_rows(arguments.file, schema, request.options)
    # A pipe may be slow to give its first row, and that wait is better spent starting JAX.
    first = list(itertools.islice(blocks, 1 if is_regular(arguments.file) else 0))
    model, k = start_model(request), arguments.top_k
    threshold = chosen_threshold(arguments, model)
    writer = PredictionWriter(
        sys.stdout, arguments.format, schema.label_names, is_open_ended=bool(threshold and not k)
    )

    done, step = 0, max(_MOST_PREDICTIONS // min(k or _USUAL_K, schema.labels), 1)
    for block in itertools.chain(first, blocks):
        for start in range(0, len(block), step):
            rows = block.take(np.arange(start, min(start + step, len(block))))
            exclude = None if exclusions is None else _rows_from(exclusions, done, len(rows))
            options: dict[str, Any] = {"exclude": exclude, "search": arguments.search}
            if threshold:
                ids, scores = model.select(rows, threshold, k=k, **options)
            else:
                ids, scores = model.predict(
                    rows, k or _USUAL_K, probabilities=arguments.probabilities, **options
                )
            writer.write(ids, scores, rows.row_ids, k and min(k, schema.labels))
            done += len(rows)
    if exclusions is not None and exclusions.shape[0] > done:
        raise DataError(
            f"it names row {exclusions.shape[0] - 1}, but the data has only {counted(done, 'row')}, "
            "counted from 0. Is this the filter for another file?",
            arguments.filter,
        )


def _rows_from(matrix: csr_matrix, start: int, rows: int) -> csr_matrix:
    """Rows past the matrix's end are empty."""
    offsets = matrix.indptr[np.minimum(np.arange(start, start + rows + 1), matrix.shape[0])]
    return make_csr(None, matrix.indices[offsets[0] : offsets[-1]], offsets - offsets[0], matrix.shape[1])
