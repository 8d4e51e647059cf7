"""Models and components, as tests make them and look at them."""

import dataclasses
import itertools

import numpy as np

from jslide.components.network.network import SparseNetwork
from jslide.config import Config
from jslide.data.copies import first_copies
from jslide.data.schema import Schema
from jslide.scoring.arrays import LabelTable, Table
from jslide.scoring.component import Examples
from jslide.storage.trees import map_arrays


def arrays_of(model):
    """All that it saves, by name."""
    found = {}
    map_arrays(found.__setitem__, model.__getstate__().model)
    return {name.removeprefix("components_"): array for name, array in found.items()}


def weights_of(model):
    """Those of its sparse network, in float32."""
    network = model.components["network"]
    weights = {"input_table": network.inputs.rows(), "label_table": network.labels.vectors.rows()}
    weights |= {f"kernel_{layer}": kernel for layer, kernel in enumerate(network.kernels, 1)}
    weights |= {f"bias_{layer}": bias for layer, bias in enumerate(network.biases)}
    return weights if network.labels.bias is None else weights | {"label_bias": network.labels.bias}


def dtypes_of(model):
    network = model.components["network"]
    return {table.codes.dtype.name for table in (network.inputs, network.labels.vectors)}


@dataclasses.dataclass(frozen=True)
class Shape:
    """Of a sparse network."""

    features: int
    labels: int
    hidden: tuple
    activation: str = "linear"
    scale: float | None = 12.0
    output_bias: bool = False
    normalize: bool = True
    value_power: float = 1.0

    def shapes(self):
        shapes = {"input_table": (self.features, self.hidden[0]), "bias_0": self.hidden[:1]}
        for layer, shape in enumerate(itertools.pairwise(self.hidden), 1):
            shapes |= {f"kernel_{layer}": shape, f"bias_{layer}": shape[1:]}
        shapes["label_table"] = self.labels, self.hidden[-1]
        return shapes | ({"label_bias": (self.labels,)} if self.output_bias else {})

    def network(self, weights, counts):
        layers = range(len(self.hidden))
        return SparseNetwork(
            labels=LabelTable.of(Table(weights["label_table"]), weights.get("label_bias"), self.scale),
            counts=np.float32(counts),
            inputs=Table(weights["input_table"]),
            kernels=tuple(weights[f"kernel_{layer}"] for layer in layers[1:]),
            biases=tuple(weights[f"bias_{layer}"] for layer in layers),
            activation=self.activation,
            value_power=self.value_power,
            normalize=self.normalize,
        )


def architecture_of(model):
    net = model.components["network"]
    sizes = len(net.inputs), len(net.labels), tuple(map(len, net.biases))
    head = net.labels.scale, net.labels.bias is not None
    return Shape(*sizes, net.activation, *head, net.normalize, net.value_power)


def with_weights(model, **weights):
    network = architecture_of(model).network(weights_of(model) | weights, model.label_counts)
    return with_components(model, network)


def with_components(model, *components):
    return dataclasses.replace(model, components=model.components | {each.kind: each for each in components})


def fitted(component, data, schema=None, queries=None, base=None, base_share=0, **settings):
    """With `queries`, the rows' hidden vectors, it is fitted as for a reranker. So are cues without."""
    schema = schema or Schema(data.features.shape[1], data.labels.shape[1])
    has_reranker = queries is not None or not settings
    given = data, first_copies(data.features), schema, Config(**settings), has_reranker, lambda _: queries
    return component.fit(Examples(*given, base or {}, base_share))
