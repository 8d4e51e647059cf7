"""The evaluate command: a model's metrics on labelled rows, as one line of JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from jslide.cli.model_options import chosen_threshold, count, make_parser, open_request, start_model
from jslide.data.sources import read_exclusions, read_labelled
from jslide.errors import InputError
from jslide.io.atomic import write_file
from jslide.io.writers import csv_cell
from jslide.metrics import LabelTotals, percent
from jslide.model.evaluation import measure

_USUAL_KS = (1, 3, 5)
_PROPENSITY_KEYS = ("propensity_a", "propensity_b")
_HEADER = b"label,training_rows,true,selected,right,precision,recall,f1,recall@5\n"


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(
        "evaluate",
        "Print P@k, nDCG@k, recall@k, PSP@k, PSnDCG@k, ECE@5, and F1 at a threshold, in percent over "
        "all of FILE, as a JSON line. A hierarchy adds each level's figures, and those of predict --parents.",
        "labelled rows in any format that training takes",
        "how FILE is read, or neighbours, ranker, propensity_a and propensity_b (default: as in training)",
    )
    parser.add_argument(
        "--top-k", type=_counts, default=[], metavar="K,...", help="cut-offs to report beside 1, 3 and 5"
    )
    parser.add_argument("--per-label", type=Path, metavar="FILE", help="write each label's figures, as CSV")
    arguments = parser.parse_args(argv)
    if (out := arguments.per_label) and out.is_file() and not _is_per_label_file(out):
        raise InputError(f"{out} exists, and is no earlier --per-label file. Choose another name.")
    request = open_request(arguments, _PROPENSITY_KEYS)
    schema = request.saved.schema
    dataset = read_labelled(arguments.file, schema, request.options)
    rows = dataset.labels.shape[0]
    exclude = None if arguments.filter is None else read_exclusions(arguments.filter, schema, rows)
    a, b = map(request.settings.get, _PROPENSITY_KEYS)
    ks = sorted({*_USUAL_KS, *arguments.top_k})
    model = start_model(request)
    options = {"exclude": exclude, "propensity_a": a, "propensity_b": b, "search": arguments.search}
    options |= {"only": request.only, "precision": arguments.precision}
    evaluation = measure(model, dataset, ks, threshold=chosen_threshold(arguments, model), **options)
    if out:
        write_file(out, _per_label(evaluation.by_label, [*schema.label_ids, *dataset.unknown_labels]))
    print(json.dumps(evaluation.result()))


def _per_label(totals: LabelTotals, names: Sequence[str]) -> Iterator[bytes]:
    """A share of nothing is left blank."""
    yield _HEADER
    columns = totals.training_rows, totals.true, totals.selected, totals.right, totals.in_top
    for name, rows, true, selected, right, in_top in zip(names, *(c.tolist() for c in columns), strict=False):
        shares = (right, selected), (right, true), (2 * right, true + selected), (in_top, true)
        cells = csv_cell(name), rows, true, selected, right, *(percent(*s) if s[1] else "" for s in shares)
        yield (",".join(map(str, cells)) + "\n").encode(errors="backslashreplace")


def _is_per_label_file(path: Path) -> bool:
    with open(path, "rb") as file:
        return _HEADER.startswith(file.read(len(_HEADER)))


def _counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]
