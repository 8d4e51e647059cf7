"""Rows a second of fine-tuning an encoder, beside transformers' PyTorch model. Needs torch and transformers.

    python experiments/encoder_speed.py data/debian-text/train.jsonl [--encoder NAME --batch 256 --tokens 128]

Both read the same rows with the same cut-off, multiply in bfloat16 on a GPU, and train a vector a label
against uniform negatives. Neither reads label text. The first epoch warms up, and the second is timed.
PyTorch gets its batches tokenized and on the GPU beforehand, each padded to its longest row.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tagging import command
from transformers import AutoModel, AutoTokenizer

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.data.sources import read_training

NEGATIVES, SCALE = 8192, 16.0  # as jslide's


def jslide_seconds(given: argparse.Namespace) -> float:
    settings = [f"encoder={given.encoder}", f"encoder_batch_size={given.batch}", f"max_tokens={given.tokens}"]
    settings += ["encoder_epochs=2", "label_text=none", "mining=none", "ranker=false"]
    with tempfile.TemporaryDirectory() as out:
        command("train", "--train", given.train, "--out", out, "--set", *settings)
        first, second = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return second["train_seconds"] - first["train_seconds"]


def torch_seconds(given: argparse.Namespace, data: Dataset, device: torch.device) -> float:
    tokenizer, model = AutoTokenizer.from_pretrained(given.encoder), AutoModel.from_pretrained(given.encoder)
    labels = torch.nn.Embedding(data.labels.shape[1], model.config.hidden_size)
    both = torch.nn.ModuleList([model, labels]).to(device).train()
    adam, is_gpu = torch.optim.Adam(both.parameters(), 3e-4, fused=True), device.type == "cuda"
    rng, batches = np.random.default_rng(0), []
    order = rng.permutation(len(data.texts))
    for rows in np.split(order, range(given.batch, len(order), given.batch)):
        texts, true = [data.texts[row] for row in rows], data.labels[rows].tocoo()
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=given.tokens, return_tensors="pt")
        active = np.append(true.col, rng.integers(len(labels.weight), size=NEGATIVES))
        batches.append((inputs.to(device), *(torch.tensor(x).long().to(device) for x in (true.row, active))))

    def epoch() -> float:
        began = time.perf_counter()
        for inputs, owners, active in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=is_gpu):
                sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
                rows, columns = map(torch.nn.functional.normalize, (sums, labels(active)))
                logs = (SCALE * rows @ columns.T).log_softmax(1)
            loss = -logs[owners, torch.arange(len(owners), device=device)].mean()
            adam.zero_grad()
            loss.backward()
            adam.step()
        loss.item()  # waits for the GPU
        return time.perf_counter() - began

    epoch()
    return epoch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    given = parser.parse_args()
    data, _ = read_training(given.train, Config(encoder=given.encoder))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    seconds = {"jslide": jslide_seconds(given), "torch": torch_seconds(given, data, device)}
    line = {"device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu"}
    line |= {f"{name}_rows_a_second": round(len(data.texts) / own) for name, own in seconds.items()}
    print(json.dumps(line | {"speed_up": round(seconds["torch"] / seconds["jslide"], 2)}))


if __name__ == "__main__":
    main()
