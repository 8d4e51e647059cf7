"""Reads a data folder: train.txt and test.txt, compressed or not."""

from __future__ import annotations

from pathlib import Path

from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.data.sources import read_labelled, read_training
from jslide.io.options import ReadOptions


def split_file(folder: Path, split: str) -> Path:
    return next(folder.glob(f"{split}.txt*"), folder / f"{split}.txt")


def read_folder(folder: Path, options: ReadOptions | None = None) -> tuple[Dataset, Schema, Dataset]:
    """The training set, its schema, and the test set."""
    data, schema = read_training(split_file(folder, "train"), options or ReadOptions())
    return data, schema, read_labelled(split_file(folder, "test"), schema)
