"""What a model is made of. Each folder fits one component, scores with it, and follows a change of labels."""

from jslide.components.cues.cues import Cues
from jslide.components.label_text.label_text import LabelText
from jslide.components.neighbours.by_encoder import EncoderNeighbours
from jslide.components.neighbours.label_search import TextNeighbours
from jslide.components.neighbours.neighbours import Neighbours
from jslide.components.network.network import SparseNetwork
from jslide.components.pretrained.encoder import PretrainedEncoder
from jslide.scoring.component import Component

# A run trains the two encoders itself, and calls `fit` for the rest.
COMPONENTS: tuple[type[Component], ...] = (
    SparseNetwork,
    PretrainedEncoder,
    LabelText,
    Cues,
    Neighbours,
    EncoderNeighbours,
    TextNeighbours,
)
