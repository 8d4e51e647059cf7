import json

import numpy as np
import pytest

from jslide.components.pretrained.bert_weights import weight_shapes
from jslide.components.pretrained.files import Pretrained, write_sentence_transformer

WORDS = [f"{a}{b}{c}" for a in "bdfgkl" for b in "aeiou" for c in "mnprst"]
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]


def tokenizer_json():
    def token(name):
        return {"SpecialToken": {"id": name, "type_id": 0}}

    text = [token("[CLS]"), {"Sequence": {"id": "A", "type_id": 0}}, token("[SEP]")]
    special = {name: {"id": name, "ids": [SPECIAL.index(name)], "tokens": [name]} for name in SPECIAL[::2]}
    vocabulary = {word: n for n, word in enumerate([*SPECIAL, *WORDS])}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": 1, "content": "[PAD]", "special": True}
                | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            ],
            "normalizer": {"type": "Lowercase"},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": text,
                "pair": [*text, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": special,
            },
            "model": {"type": "WordPiece", "vocab": vocabulary, **model},
        }
    )


def write_encoder(folder, architecture="bert", pooling="mean", prefix="", layers=2, spread=0.1, tokens=16):
    """A tiny encoder with random weights, which are the same every time."""
    sizes = {"vocab_size": len(WORDS) + 4, "max_position_embeddings": tokens + 2, "pad_token_id": 1}
    if architecture == "distilbert":
        sizes |= {"dim": 32, "hidden_dim": 48, "n_layers": layers, "n_heads": 4}
    else:
        sizes |= {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
        }
    config = {"architecture": architecture, "vocabulary": len(WORDS) + 4, "width": 32, "inner_width": 48}
    config |= {"layers": layers, "heads": 4, "positions": tokens + 2, "position_offset": 0}
    config |= {"token_types": 2 * (architecture not in ("distilbert", "mpnet")), "activation": "gelu"}
    config |= {"pooling": pooling, "normalize": True, "max_tokens": tokens}
    config |= {"norm_eps": 1e-5, "lower_case": False}
    if architecture == "mpnet":
        config["distance_buckets"] = 32
    if architecture == "modernbert":
        config["rope_thetas"] = [1]  # only the weights' shapes are taken from `config`
        sizes |= {"local_attention": 6, "global_attn_every_n_layers": 2, "local_rope_theta": 100.0}
        sizes |= dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), 0)
    config |= {"query_prefix": prefix, "label_prefix": ""}
    config["files"] = {
        "config.json": {"model_type": architecture, **sizes},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"},
    }
    rng = np.random.RandomState(0)  # whose stream is frozen
    weights = {
        name: np.float32(rng.normal(name.endswith("scale"), 1 if name == "words" else spread, shape))
        for name, shape in weight_shapes(config).items()
    }
    write_sentence_transformer(folder, Pretrained(config, weights, tokenizer_json()))
    return folder


@pytest.fixture(scope="session")
def make_encoder():
    return write_encoder


@pytest.fixture(scope="session")
def words():
    return WORDS
