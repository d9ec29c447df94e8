"""The `cached` and `naive` decoders, which run any model with and without its state cache."""

from nextword_bench.decoders.loop_decoder import LoopDecoder
from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.graph_loop import decode_with_graphs
from nextword_bench.generation.token_loop import decode
from nextword_bench.models.protocol import Model
from nextword_bench.models.subwords import SubwordTokenizer
from nextword_bench.models.uncached import UncachedModel
from nextword_bench.models.vocabulary import Vocabulary
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel
lazy from nextword_bench.runtime.module_runner import create_static_model


def create_naive_decoder(model: Model) -> LoopDecoder:
    """Create a decoder that encodes the whole sequence again at every step."""
    return LoopDecoder(UncachedModel(model), decode)


def create_cached_decoder(model: Model) -> LoopDecoder:
    """Create a decoder that reuses the model's state. A Hugging Face model on CUDA replays a graph."""
    if not model.info.has_state:
        note = "the same as naive: the module does not take and return a state"
        return LoopDecoder(UncachedModel(model), decode, get_note=lambda: note)
    # The tokenizer is checked first, because resolving `HuggingFaceModel` imports transformers.
    is_trained_model = isinstance(model.tokenizer, Vocabulary | SubwordTokenizer)
    if model.device.startswith("cuda") and not is_trained_model and isinstance(model, HuggingFaceModel):
        return create_graph_decoder(model)
    return LoopDecoder(model, decode)


def create_graph_decoder(model: HuggingFaceModel) -> LoopDecoder:
    """Create a decoder that replays the transformers module as a graph, or runs it eagerly if it cannot."""
    try:
        static_model = create_static_model(model)
    except UnsupportedError as error:
        note = f"ran eagerly: {error}"
        return LoopDecoder(model, decode, get_note=lambda: note)
    return LoopDecoder(
        static_model, decode_with_graphs, get_note=lambda: "replayed a CUDA graph", has_own_runtime=True
    )
