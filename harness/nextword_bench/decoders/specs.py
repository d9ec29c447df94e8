"""The table of built-in decoders. Other modules read a row's fields and never compare a decoder's name.

Importing this module does not import torch: a decoder's module is imported when `create` is called.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nextword_bench.config import parameters
from nextword_bench.errors import make_unknown_name_error
lazy from nextword_bench.decoders.cached import create_cached_decoder, create_naive_decoder
lazy from nextword_bench.decoders.ctranslate2 import CTranslate2Decoder
lazy from nextword_bench.decoders.custom import CustomDecoder
lazy from nextword_bench.decoders.fast import create_fast_decoder
lazy from nextword_bench.decoders.huggingface import GenerateDecoder, PromptLookupDecoder
lazy from nextword_bench.decoders.huggingface_assisted import AssistedDecoder
lazy from nextword_bench.decoders.huggingface_compiled import CompiledGenerateDecoder
lazy from nextword_bench.generation.request import Decoder
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel

DEFAULT_DECODER = "cached"
PLAYGROUND_DECODER = "fast"  # for the models that it supports; the others use `DEFAULT_DECODER`
HUGGINGFACE_REFERENCE = "hf"  # defines the correct output of a Hugging Face model
UNCACHED_REFERENCE = "naive"  # defines the correct output of other models, and of word suggestion

# An alias, because a dataclass evaluates the types of its fields, which would import torch.
type DecoderFactory = Callable[..., Decoder]


@dataclass(frozen=True)
class DecoderSpec:
    """A decoder's factory, and the properties that the rest of the package depends on.

    Attributes:
        create: Builds the decoder from a model and the keyword arguments in `argument_names`. It is a
            lambda, so that the lazy import stays unresolved.
        accepts_any_model: `create` also accepts n-gram and LSTM models.
        is_plain_loop: It runs this package's loops on the unchanged model, so it can explain its beams.
        suggests_words: It also suggests words and scores text: unless `is_plain_loop`, on its own runtime.
        uses_cache: A step reuses the state of earlier steps instead of encoding the whole sequence again.
        calls_generate: It is a mode of transformers' `generate`.
        follows_seed: When sampling, it must return the reference's tokens and not only its distribution.
        has_own_weights: It copies the weights outside torch, so the loaded module is not part of its memory.
        requires_compiled_graph: A case is skipped if `torch.compile` produced no graph.
        needs_priming: Its first use compiles or converts something that is then cached on disk.
        extra_speedups: Maps each additional speed-up metric to the decoder that it is measured against.
        trades_memory_for_speed: Reports show its additional memory and its draft acceptance rate.
        argument_names: The keywords of `--param` that it takes, and `draft_model` if it needs one.
        report_rank: The sort key of its findings in a report, lowest first.
        color: Its color in charts, from the Okabe-Ito palette. With None, a report assigns an unused one.
        description: A few words that introduce it in a report.
    """

    create: DecoderFactory
    accepts_any_model: bool = False
    is_plain_loop: bool = False
    suggests_words: bool = False
    uses_cache: bool = True
    calls_generate: bool = False
    follows_seed: bool = True
    has_own_weights: bool = False
    requires_compiled_graph: bool = False
    needs_priming: bool = False
    extra_speedups: Mapping[str, str] = field(default_factory=dict)
    trades_memory_for_speed: bool = False
    argument_names: tuple[str, ...] = ()
    report_rank: int = 3
    color: str | None = None
    description: str = ""


DECODERS: dict[str, DecoderSpec] = {
    "cached": DecoderSpec(
        lambda model: create_cached_decoder(model),
        accepts_any_model=True,
        is_plain_loop=True,
        suggests_words=True,
        extra_speedups={"speedup_over_naive": UNCACHED_REFERENCE},
        report_rank=2,
        color="#0072b2",
        description="loop with a KV cache",
    ),
    "naive": DecoderSpec(
        lambda model: create_naive_decoder(model),
        accepts_any_model=True,
        is_plain_loop=True,
        suggests_words=True,
        uses_cache=False,
        color="#e69f00",
        description="loop without a cache",
    ),
    "fast": DecoderSpec(
        lambda model: create_fast_decoder(model),
        suggests_words=True,
        needs_priming=True,
        trades_memory_for_speed=True,
        report_rank=1,
        color="#009e73",
        description="optimized runtime",
    ),
    "hf": DecoderSpec(
        lambda model: GenerateDecoder(model),
        calls_generate=True,
        color="#8c8c8c",
        description="transformers' generate",
    ),
    "hf-nocache": DecoderSpec(
        lambda model: GenerateDecoder(model, use_cache=False),
        uses_cache=False,
        calls_generate=True,
        color="#d55e00",
        description="generate, no KV cache",
    ),
    "hf-compiled": DecoderSpec(
        lambda model: CompiledGenerateDecoder(model),
        calls_generate=True,
        requires_compiled_graph=True,
        color="#56b4e9",
        description="generate, torch.compile",
    ),
    "hf-lookup": DecoderSpec(
        lambda model: PromptLookupDecoder(model),
        calls_generate=True,
        follows_seed=False,
        color="#d9cc2e",
        description="generate, prompt lookup",
    ),
    "hf-assisted": DecoderSpec(
        lambda model, **arguments: AssistedDecoder(model, **arguments),
        calls_generate=True,
        follows_seed=False,
        argument_names=(parameters.DRAFT_MODEL_ARGUMENT, "draft_length"),
        description="generate, draft model",
    ),
    "ctranslate2": DecoderSpec(
        lambda model: CTranslate2Decoder(model),
        follows_seed=False,
        has_own_weights=True,
        needs_priming=True,
        color="#cc79a7",
        description="CTranslate2 engine",
    ),
}
SUGGESTION_DECODERS = tuple(name for name, spec in DECODERS.items() if spec.suggests_words)


def get_decoder_spec(name: str) -> DecoderSpec:
    """Return the spec of the built-in or custom decoder `name`.

    A stored run may name a decoder that this version lacks. It gets the default properties, and only its
    `create` raises.
    """
    if name in DECODERS:
        return DECODERS[name]
    if is_custom_decoder(name):
        return DecoderSpec(
            lambda model, /, **arguments: CustomDecoder(name, model, arguments),
            follows_seed=False,
            report_rank=0,
            description="custom decoder",
        )

    def reject_model(model: HuggingFaceModel) -> Decoder:
        raise _make_unknown_decoder_error(name)

    return DecoderSpec(reject_model)


def is_custom_decoder(name: str) -> bool:
    """Return whether `name` has the form `FILE.py:NAME` or `module:NAME`."""
    return ":" in name


def check_decoder_name(name: str) -> None:
    """Raise `UsageError` unless `name` is a built-in decoder or has the form of a custom one."""
    if name not in DECODERS and not is_custom_decoder(name):
        raise _make_unknown_decoder_error(name)


def _make_unknown_decoder_error(name: str) -> Exception:
    if name.endswith(".py"):
        return make_unknown_name_error("decoder", name, [f"{name}:NAME"])
    return make_unknown_name_error("decoder", name, DECODERS, ", or give FILE.py:NAME")
