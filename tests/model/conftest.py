import functools

import numpy as np
import pytest
from scipy import sparse

from jslide.components.neighbours.neighbours import Neighbours
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.io.arrays import as_features
from jslide.model.model import Model
from tests import stored
from tests.stored import Shape

COSINE = Shape(features=41, labels=301, hidden=(16,), value_power=0.5)


def random_model(architecture=COSINE, seed=0, schema=None, settings=None, backend="auto"):
    """A model with random weights, in which a training row had two labels on average."""
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(size=s).astype(np.float32) for name, s in architecture.shapes().items()}
    schema = schema or Schema(architecture.features, architecture.labels)
    counts = 2 * rng.integers(0, 9, architecture.labels)
    components = {"network": architecture.network(weights, counts)}
    return Model(schema, settings or {}, components, counts, int(counts.sum() // 2), backend=backend)


@pytest.fixture(scope="session", params=["numpy", "jax"])
def make_model(request):
    """`random_model`, on each back end."""

    return functools.partial(random_model, backend="xla" if request.param == "jax" else "auto")


@pytest.fixture(scope="session")
def model(make_model):
    return make_model()


@pytest.fixture(scope="session")
def X():
    rng = np.random.default_rng(1)
    values = rng.normal(size=(13, COSINE.features)) * (rng.random((13, COSINE.features)) < 0.2)
    values[4] = 0
    return sparse.csr_matrix(values.astype(np.float32))


@pytest.fixture(scope="session")
def dense_logits():
    """What `Shape` describes, in float64."""

    def unit(x):
        return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30)

    def logits(model, X):
        net = stored.architecture_of(model)
        weights = {
            n: np.asarray(stored.weights_of(model)[n])[: s[0]].astype(np.float64)
            for n, s in net.shapes().items()
        }
        h = X.toarray().astype(np.float64)
        h = np.sign(h) * abs(h) ** net.value_power
        h = unit(h) if net.normalize else h
        for layer in range(len(net.hidden)):
            h = h @ weights[f"kernel_{layer}" if layer else "input_table"] + weights[f"bias_{layer}"]
            h = np.maximum(h, 0) if net.activation == "relu" else h
        table = weights["label_table"]
        scores = h @ table.T if net.scale is None else net.scale * unit(h) @ unit(table).T
        return scores + weights.get("label_bias", 0)

    return logits


@pytest.fixture(scope="session")
def training_rows():
    """Their labels are 40 of the model's, spread over its ids. Feature 3 names one of them."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(90, COSINE.features)) * (rng.random((90, COSINE.features)) < 0.2)
    y = np.zeros((90, COSINE.labels))
    y[:, 20:300:7] = rng.random((90, 40)) < 0.05
    y[:, 20] = x[:, 3] > 0
    return Dataset(as_features(x), as_features(y))


@pytest.fixture(scope="session")
def make_voting(make_model, training_rows):
    return lambda: stored.with_components(
        make_model(), stored.fitted(Neighbours, training_rows, neighbours=45)
    )


@pytest.fixture(scope="session")
def voting(make_voting):
    return make_voting()


@pytest.fixture(scope="session")
def assert_best():
    def check(found, logits, k):
        ids = np.argsort(-logits, axis=1)[:, :k]
        scores = np.take_along_axis(logits, ids, axis=1)
        np.testing.assert_allclose(found[1], scores, rtol=1e-4, atol=1e-4)
        np.testing.assert_array_equal(found[0], np.where(np.isinf(scores), -1, ids))

    return check
