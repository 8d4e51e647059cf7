"""A model's arrays, as tests look at them."""

from jslide.saved import format_1
from jslide.saved.packed import expanded


def weights_of(model):
    return expanded(model._saved.parts[0]).arrays | expanded(model._saved.needed("head")).arrays


def extras_of(model):
    part = model._saved.part("vote") or model._saved.part("extras")
    return expanded(part).arrays if part else {}


def architecture_of(model):
    return format_1.architecture_of(model._saved)
