"""What a model is made of. Each folder fits one component, scores with it, and follows a change of labels.

To add a component, import it here. A run trains the two encoders itself, and calls `fit` for the rest.
"""

from typing import Any

from jslide.components.cues.cues import Cues
from jslide.components.label_text.label_text import LabelText
from jslide.components.neighbours.by_encoder import EncoderNeighbours
from jslide.components.neighbours.label_search import TextNeighbours
from jslide.components.neighbours.neighbours import Neighbours
from jslide.components.network.network import SparseNetwork
from jslide.components.passages.passages import EncoderPassages, Passages
from jslide.components.phrases.phrases import Phrases
from jslide.components.pretrained.encoder import PretrainedEncoder

COMPONENTS: list[Any] = [each for each in globals().values() if hasattr(each, "evidence")]
