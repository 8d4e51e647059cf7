"""The systems that serving.py compares, each in a process of its own.

    python serving_systems.py train PEER FOLDER < rows.json
    python serving_systems.py serve SYSTEM FOLDER

A row is a text, or [feature ids, values]. A server gets JSON lines with "rows" and "calls", which are pairs
of a size and a k, and answers with the labels and each call's CPU seconds. Each system imports only what it
needs, since that is timed, and the peers run in an environment that has no jslide.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

JSLIDE = {  # the arguments of `load`, and the search
    "jslide": ({}, "auto"),
    "jslide-exact": ({}, "exact"),
    "jslide-fast": ({"ranker": False}, "auto"),
}


def as_matrix(rows: list[Any], width: int) -> Any:
    import numpy as np
    from scipy.sparse import csr_matrix

    ids, values = (np.concatenate([row[n] for row in rows]) for n in (0, 1))
    offsets = np.cumsum([0, *(len(row[0]) for row in rows)])
    return csr_matrix((values, ids.astype(np.int32), offsets), (len(rows), width), np.float32)


class Jslide:
    def __init__(self, name: str, folder: Path) -> None:
        import jslide

        options, self.search = JSLIDE[name]
        self.model = jslide.load(folder, **options)
        self.names = list(self.model.schema.label_ids)
        # With no reranker, a probability takes every label's logit, so it gives scores.
        self.probabilities = self.model.is_calibrated

    def prepare(self, rows: list[Any]) -> Any:
        return rows if isinstance(rows[0], str) else as_matrix(rows, self.model.schema.features)

    def predict(self, rows: Any, k: int) -> list[list[str]]:
        ids, _ = self.model.predict(rows, k, search=self.search, probabilities=self.probabilities)
        return [[self.names[i] for i in row if i >= 0] for row in ids.tolist()]


class OnFeatures:
    """A peer that takes features, behind scikit-learn's TF-IDF of words if the rows are text."""

    def __init__(self, folder: Path) -> None:
        self.tfidf, self.width, self.names = pickle.loads((folder / "features.pickle").read_bytes())
        self.load(str(folder / "model"))

    @classmethod
    def train(cls, folder: Path, rows: list[Any], labels: list[list[str]], width: int) -> None:
        import numpy as np
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.preprocessing import MultiLabelBinarizer

        tfidf = TfidfVectorizer(sublinear_tf=True, dtype=np.float32) if isinstance(rows[0], str) else None
        x = (
            (tfidf.fit_transform(rows) if tfidf else as_matrix(rows, width))
            .astype("float32")
            .sorted_indices()
        )
        y = (binarizer := MultiLabelBinarizer(sparse_output=True)).fit_transform(labels).astype("float32")
        cls.fit(str(folder / "model"), x, y)
        (folder / "features.pickle").write_bytes(
            pickle.dumps((tfidf, x.shape[1], binarizer.classes_.tolist()))
        )

    def prepare(self, rows: list[Any]) -> Any:
        return rows if isinstance(rows[0], str) else as_matrix(rows, self.width)

    def predict(self, rows: Any, k: int) -> list[list[str]]:
        x = self.tfidf.transform(rows) if isinstance(rows, list) else rows
        return [[self.names[i] for i in row] for row in self.ranked(x, k)]


class Omikuji(OnFeatures):
    @staticmethod
    def fit(path: str, x: Any, y: Any) -> None:
        import omikuji
        from peers import row_slices

        with open(f"{path}.txt", "w") as file:
            print(*x.shape, y.shape[1], file=file)
            for own, true in zip(row_slices(x), row_slices(y), strict=True):
                pairs = map("{}:{:.5f}".format, x.indices[own].tolist(), x.data[own].tolist())
                print(",".join(map(str, y.indices[true].tolist())), " ".join(pairs), file=file)
        omikuji.Model.train_on_data(file.name, n_threads=1).save(path)
        os.unlink(file.name)

    def load(self, path: str) -> None:
        import omikuji

        self.model = omikuji.Model.load(path)
        self.model.densify_weights(0.1, n_threads=1)  # as its own command does, to predict faster
        self.model.init_prediction_thread_pool(1)

    def ranked(self, x: Any, k: int) -> Any:
        ids, values, offsets = x.indices.tolist(), x.data.tolist(), x.indptr.tolist()
        rows = (zip(ids[s], values[s], strict=True) for s in map(slice, offsets, offsets[1:]))
        return ([label for label, _ in self.model.predict(row, top_k=k)] for row in rows)


class Pecos(OnFeatures):
    @staticmethod
    def fit(path: str, x: Any, y: Any) -> None:
        from pecos.xmc import Indexer, LabelEmbeddingFactory
        from pecos.xmc.xlinear.model import XLinearModel

        tree = Indexer.gen(LabelEmbeddingFactory.create(y, x, method="pifa", threads=1), threads=1)
        XLinearModel.train(x, y.tocsc(), C=tree, threads=1).save(path)

    def load(self, path: str) -> None:
        from pecos.xmc.xlinear.model import XLinearModel

        self.model = XLinearModel.load(path, is_predict_only=True)  # its fast inference path

    def ranked(self, x: Any, k: int) -> Any:
        x.sort_indices()
        found = self.model.predict(x, only_topk=k, threads=1)
        return (
            found.indices[s][(-found.data[s]).argsort()] for s in map(slice, found.indptr, found.indptr[1:])
        )


class FastText:
    """With its tutorial's settings for several labels a row; for very many labels, hierarchical softmax."""

    def __init__(self, folder: Path) -> None:
        import fasttext

        self.model = fasttext.load_model(str(folder / "model"))

    @classmethod
    def train(cls, folder: Path, rows: list[Any], labels: list[list[str]], width: int) -> None:
        import fasttext

        with open(folder / "rows.txt", "w", encoding="utf-8") as file:
            for text, true in zip(cls.lines(cls.prepare(rows)), labels, strict=True):
                print(*(f"__label__{name}" for name in true), text, file=file)
        loss = "ova" if len(set().union(*labels)) < 5000 else "hs"
        for rate in (0.5, 0.25, 0.1):  # the highest at which it does not stop with a NaN
            with contextlib.suppress(RuntimeError):
                model = fasttext.train_supervised(
                    file.name, lr=rate, epoch=25, loss=loss, thread=1, verbose=0
                )
                break
        model.save_model(str(folder / "model"))
        os.unlink(file.name)

    @staticmethod
    def prepare(rows: list[Any]) -> list[str]:
        return [row if isinstance(row, str) else " ".join(map(str, row[0])) for row in rows]

    @staticmethod
    def lines(texts: list[str]) -> list[str]:
        import re

        return [re.sub(r"\W+", " ", text.lower()) for text in texts]

    def predict(self, rows: list[str], k: int) -> list[list[str]]:
        return [
            [name.removeprefix("__label__") for name in row]
            for row in self.model.predict(self.lines(rows), k)[0]
        ]


PEERS: dict[str, Any] = {"omikuji": Omikuji, "pecos": Pecos, "fasttext": FastText}


def serve(name: str, folder: Path) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Omikuji logs to standard output, from Rust
    system = Jslide(name, folder) if name in JSLIDE else PEERS[name](folder)
    for line in sys.stdin:
        request, labels, seconds, done = json.loads(line), [], [], 0
        if request.get("warm_up") and name in JSLIDE:
            system.model.warm_up(search=system.search)
        for size, k in request["calls"]:
            rows, done = system.prepare(request["rows"][done : done + size]), done + size
            if request.get("featurized") and isinstance(rows, list):
                rows = (
                    system.model.schema.featurizer.transform(rows)
                    if name in JSLIDE
                    else system.tfidf.transform(rows)
                )
            began = time.process_time()
            labels += system.predict(rows, k)
            seconds.append(time.process_time() - began)
        print(json.dumps({"labels": labels, "seconds": seconds}), file=answers, flush=True)


if __name__ == "__main__":
    action, name, folder = sys.argv[1:]
    if action == "train":
        PEERS[name].train(Path(folder), **json.load(sys.stdin))
    else:
        serve(name, Path(folder))
