"""Compare jslide's encoders with the reference's. Needs `pip install sentence-transformers`.

python experiments/check_encoders.py [NAME_OR_FOLDER ...]

For each model it prints whether the tokens are the same, and the largest difference between the vectors, as a
share of their largest component. ONNX Runtime's are compared with JAX's, and its 8-bit ones by their cosine.
Then it changes every weight, exports the model, and compares again with what sentence-transformers makes of
that folder. It fails if a difference is more than rounding.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from importlib.metadata import version

import jax
import numpy as np
from scipy.sparse import csr_matrix
from sentence_transformers import SentenceTransformer

from jslide.components.pretrained.bert_weights import in_8_bits
from jslide.components.pretrained.files import Pretrained, read_pretrained, write_sentence_transformer
from jslide.components.pretrained.forward import Architecture
from jslide.components.pretrained.session import Session
from jslide.components.pretrained.tokens import tokenizer_of
from jslide.components.pretrained.transformer import Transformer
from jslide.io.matrices import unit
from jslide.ops.backend import matmul_dtype
from jslide.scoring.arrays import Table
from jslide.scoring.batching import as_sparse_rows

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
)
TEXTS = [
    "cat",
    "A library for training classifiers over millions of labels.",
    "Über die Wärmeleitfähigkeit dünner Schichten: eine Einführung (2. Auflage)",
    "東京の天気は晴れです。 Привет, мир! 🙂",
    "Two  spaces,\ta tab\nand a new line; the the the same word.",
    " ".join(f"Sentence {number} of a text that is too long for any model." for number in range(400)),
]
MOST_TOKENS = 512
ROUNDING = {"float32": 1e-4, "bfloat16": 5e-2}


def ours(pretrained: Pretrained) -> tuple[csr_matrix, np.ndarray]:
    encoder = Transformer.of(*pretrained[:2], None)
    (tokens, _) = tokenizer_of(pretrained).encode(TEXTS)
    batch = as_sparse_rows(tokens, len(TEXTS), encoder.shape.max_tokens, tokens.nnz)
    return tokens, np.asarray(jax.jit(Transformer.__call__)(encoder, batch))[: len(TEXTS)]


def in_onnx(pretrained: Pretrained, tokens: csr_matrix, is_rounded: bool) -> np.ndarray:
    weights = (in_8_bits if is_rounded else dict)(pretrained.weights)
    words = Table.of(weights.pop("words"), is_rounded)
    return Session(Architecture.of(pretrained.config), words, weights).embed(tokens)


def compare(name: str, tokens: csr_matrix, vectors: np.ndarray) -> tuple[bool, float]:
    """The reference gives a plain model mean pooling too."""
    model = SentenceTransformer(name, device="cpu")
    model.max_seq_length = min(model.max_seq_length, MOST_TOKENS)
    del model[2:]  # the normalising, which would hide a wrong length
    wanted = model.encode_query(TEXTS)
    prompted = [model.prompts["query"] + text for text in TEXTS]
    ids = model.tokenizer(prompted, truncation=True, max_length=model.max_seq_length)["input_ids"]
    same_tokens = ids == [row.tolist() for row in np.split(tokens.indices, tokens.indptr[1:-1])]
    return same_tokens, float(f"{np.abs(vectors - wanted).max() / np.abs(wanted).max():.2g}")


def check(name: str) -> dict[str, object]:
    pretrained = read_pretrained(name)
    pretrained.config["max_tokens"] = min(pretrained.config["max_tokens"], MOST_TOKENS)
    tokens, vectors = ours(pretrained)
    same_tokens, difference = compare(name, tokens, vectors)
    exact, rounded = (in_onnx(pretrained, tokens, is_rounded) for is_rounded in (False, True))
    onnx_difference = float(f"{np.abs(exact - unit(vectors)).max() / np.abs(exact).max():.2g}")

    rng = np.random.default_rng(0)
    for array in pretrained.weights.values():
        array += 0.002 * rng.standard_normal(array.shape, np.float32)
    tokens, vectors = ours(pretrained)
    with tempfile.TemporaryDirectory() as folder:
        write_sentence_transformer(folder, pretrained)
        export_same_tokens, export_difference = compare(folder, tokens, vectors)
        again = read_pretrained(folder)
    same_weights = all(np.array_equal(again.weights[key], array) for key, array in pretrained.weights.items())
    close = max(difference, onnx_difference, export_difference) < ROUNDING[matmul_dtype().name]
    return {
        "model": name,
        **{key: pretrained.config[key] for key in ("architecture", "pooling", "query_prefix")},
        "tokens": np.diff(tokens.indptr).tolist(),
        "same_tokens": same_tokens,
        "difference": difference,
        "onnx_difference": onnx_difference,
        "least_cosine_in_8_bits": round(float((exact * rounded).sum(axis=1).min()), 4),
        "export_same_tokens": export_same_tokens,
        "export_difference": export_difference,
        "export_same_weights": same_weights,
        "passed": close and same_tokens and export_same_tokens and same_weights,
        "dtype": matmul_dtype().name,
        "device": jax.devices()[0].device_kind,
        "versions": {p: version(p) for p in ("jax", "tokenizers", "transformers", "sentence-transformers")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", metavar="NAME_OR_FOLDER", nargs="*", default=MODELS)
    passed = True
    for name in parser.parse_args().models:
        print(json.dumps(result := check(name)), flush=True)
        passed &= bool(result["passed"])
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
