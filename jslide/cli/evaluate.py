"""The evaluate command: a model's metrics on labelled rows, as one line of JSON."""

from __future__ import annotations

import json

from jslide.cli.model_options import count, make_parser, open_request, start_model
from jslide.data.sources import read_exclusions, read_labelled
from jslide.inference.metrics import evaluate

_USUAL_KS = (1, 3, 5)
_PROPENSITY_KEYS = ("propensity_a", "propensity_b")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(
        "evaluate",
        "Print P@k, nDCG@k, recall@k, PSP@k and PSnDCG@k, in percent over all of FILE, as a JSON line.",
        "labelled rows in any format that training takes",
        "how FILE is read, or neighbours, propensity_a and propensity_b (default: as in training)",
    )
    parser.add_argument(
        "--top-k", type=_counts, default=[], metavar="K,...", help="cut-offs to report beside 1, 3 and 5"
    )
    arguments = parser.parse_args(argv)
    request = open_request(arguments, _PROPENSITY_KEYS)
    schema = request.saved.schema
    dataset = read_labelled(arguments.file, schema, request.options)
    rows = dataset.labels.shape[0]
    exclude = None if arguments.filter is None else read_exclusions(arguments.filter, schema, rows)
    a, b = map(request.settings.get, _PROPENSITY_KEYS)
    ks = sorted({*_USUAL_KS, *arguments.top_k})
    metrics = evaluate(
        start_model(request),
        dataset,
        ks,
        exclude=exclude,
        propensity_a=a,
        propensity_b=b,
        search=arguments.search,
    )
    print(json.dumps(metrics))


def _counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]
