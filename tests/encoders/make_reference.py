"""Writes reference.json: the start of each vector that sentence-transformers gives. It needs that package."""

import json
import tempfile
from pathlib import Path

from conftest import write_encoder
from sentence_transformers import SentenceTransformer

TINY_TEXTS = ["bam", "Dot fun, gip kit lap", "bam ban dot " * 50, "bam [PAD] dot [PAD] [PAD] kit"]
MINILM_TEXTS = [
    "cat",
    "A library for millions of labels.",
    "Über die Wärme dünner Schichten 🙂",
    "long text " * 200,
]
TINY = [
    {"architecture": "bert", "pooling": "mean", "prefix": "kit "},
    {"architecture": "distilbert", "pooling": "cls"},
    {"architecture": "roberta", "pooling": "max"},
    {"architecture": "xlm-roberta", "pooling": "mean"},
    {"architecture": "mpnet", "tokens": 140, "spread": 0.3},
    {"architecture": "modernbert", "layers": 3, "spread": 0.3},
]


def case(name, texts):
    vectors = SentenceTransformer(name, device="cpu").encode_query(texts)[:, :6]
    return {"texts": texts, "vectors": vectors.astype(float).round(6).tolist()}


cases = {"minilm": case("sentence-transformers/all-MiniLM-L6-v2", MINILM_TEXTS), "tiny": []}
for options in TINY:
    with tempfile.TemporaryDirectory() as folder:
        cases["tiny"].append({"options": options} | case(write_encoder(folder, **options), TINY_TEXTS))
Path(__file__).with_name("reference.json").write_text(json.dumps(cases) + "\n")
