"""The predict command: the best labels of each row, printed as the rows arrive."""

from __future__ import annotations

import itertools
import sys

import numpy as np
from scipy.sparse import csr_matrix

from jslide.cli.model_options import count, make_parser, open_request, start_model
from jslide.data.sources import read_exclusions, stream_rows
from jslide.errors import DataError, counted
from jslide.io.matrices import make_csr
from jslide.io.streams import is_regular
from jslide.io.writers import FORMATS, PredictionWriter

_MOST_PREDICTIONS = 1 << 20  # rows times k, held at once


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(
        "predict",
        "Print one record for each row of FILE: its best labels, best first, each with its score. "
        "A score is the label's logit plus the vote of the nearest training rows, not a probability.",
        "rows in any format that training takes, with or without labels, or lines of plain text",
        "how FILE is read, as in id_column=sku; or neighbours=0, for the network without the vote",
    )
    parser.add_argument("--top-k", type=count, default=5, metavar="K", help="labels a row (default 5)")
    parser.add_argument("--format", choices=FORMATS, default="pairs", help="of the output (default pairs)")
    arguments = parser.parse_args(argv)
    request = open_request(arguments)
    schema = request.saved.schema
    exclusions = None if arguments.filter is None else read_exclusions(arguments.filter, schema)
    blocks = stream_rows(arguments.file, schema, request.options)
    # A pipe may be slow to give its first row, and that wait is better spent starting JAX.
    first = list(itertools.islice(blocks, 1 if is_regular(arguments.file) else 0))
    model, writer = start_model(request), PredictionWriter(sys.stdout, arguments.format, schema.label_names)

    done, step = 0, max(_MOST_PREDICTIONS // min(arguments.top_k, schema.labels), 1)
    for block in itertools.chain(first, blocks):
        for start in range(0, block.features.shape[0], step):
            rows = slice(start, start + step)
            features = block.features[rows]
            exclude = None if exclusions is None else _rows_from(exclusions, done, features.shape[0])
            ids, scores = model.predict(features, arguments.top_k, exclude=exclude, search=arguments.search)
            writer.write(ids, scores, None if block.ids is None else block.ids[rows])
            done += features.shape[0]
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
