"""Tests of the weights that are attributed to a custom decoder."""

import copy
import gc
import shutil
import weakref

import psutil
import pytest
import torch

from nextword_bench.entry import load_model
from nextword_bench.measurement import memory
from nextword_bench.measurement.model_size import RetainedWeights
from nextword_bench.system.host import is_linux
from tiny_translators import save_tiny_translator

INPUT_IDS = torch.tensor([[5, 6]])


@pytest.fixture(autouse=True)
def _freeze_gc():
    """Exclude the libraries' objects from garbage collection, as a worker does."""
    gc.freeze()
    yield
    gc.unfreeze()


def copy_to_bfloat16(module):
    return copy.deepcopy(module).bfloat16()


def convert_to_arrays(module):
    """Return a closure that holds the weights as float16 arrays, and views of those arrays."""
    arrays = [parameter.detach().half().numpy() for parameter in module.parameters()]
    return lambda: (arrays, [array[:1] for array in arrays])


@pytest.mark.parametrize(
    ("make_decoder", "size_ratio", "keeps_module", "has_embeddings"),
    [
        (lambda module: module, 1, True, True),
        (lambda module: module.bfloat16(), 0.5, True, True),
        (copy_to_bfloat16, 0.5, False, True),
        (lambda module: (module, copy_to_bfloat16(module)), 1.5, True, True),
        (lambda module: list(module.children()), 1, False, True),
        (lambda module: (copy_to_bfloat16(module), module.to("meta")), 0.5, True, True),
        (convert_to_arrays, 0.5, False, False),
        (lambda module: "another engine", None, False, False),
    ],
)
def test_size_is_that_of_retained_weights(
    get_tiny_model, make_decoder, size_ratio, keeps_module, has_embeddings
):
    model = load_model(get_tiny_model(), "cpu", "float32")
    original_bytes = model.size_bytes
    module_reference = weakref.ref(model.module)
    weights = RetainedWeights(model)
    weights.transfer_ownership(make_decoder(model.module))
    assert weights.measure_size_bytes() == (size_ratio and size_ratio * original_bytes)
    assert model.size_bytes == min(size_ratio or 0, 1) * original_bytes  # the bytes that a step reads
    assert (module_reference() is not None) == keeps_module
    assert bool(weights.embeddings) == has_embeddings


def test_converted_encoder_decoder_is_freed(tmp_path):
    save_tiny_translator("t5", tmp_path)
    model = load_model(str(tmp_path), "cpu", "float32")
    module_reference = weakref.ref(model.module)
    RetainedWeights(model).transfer_ownership(copy_to_bfloat16(model.module))
    assert module_reference() is None


def test_offloaded_weights_count_once(get_tiny_model):
    model = load_model(get_tiny_model(), "auto:0.02MB", "float32")
    original_bytes = model.size_bytes
    weights = RetainedWeights(model)
    weights.transfer_ownership(model.module)
    model.module(INPUT_IDS)  # unties the placeholder of the head from that of the embedding
    assert weights.measure_size_bytes() == original_bytes


@pytest.mark.filterwarnings("ignore")  # torch.ao is deprecated, but still widely used
def test_quantized_packed_weights_are_counted(get_tiny_model):
    model = load_model(get_tiny_model("llama"), "cpu", "float32")
    weights = RetainedWeights(model)
    quantized = torch.ao.quantization.quantize_dynamic(model.module, {torch.nn.Linear})
    weights.transfer_ownership(quantized)
    int8_bytes = sum(layer.weight().numel() for layer in quantized.modules() if hasattr(layer, "in_features"))
    other_bytes = sum(tensor.nbytes for tensor in (*quantized.parameters(), *quantized.buffers()))
    assert weights.measure_size_bytes() == int8_bytes + other_bytes


def test_remaining_weights_are_copied_out_of_checkpoint(get_tiny_model):
    model = load_model(get_tiny_model(), "cpu", "float32")
    weights = RetainedWeights(model)
    module = model.module
    norm = module.transformer.ln_f
    norm.weight = torch.nn.Parameter(norm.weight.clone())
    head_view = module.lm_head.weight.detach()[3:].T
    weights.transfer_ownership([module, head_view])
    expected_logits = module(INPUT_IDS).logits
    original_address = module.lm_head.weight.data_ptr()

    weights.measure_size_bytes()
    assert module.lm_head.weight.data_ptr() != original_address
    assert head_view.data_ptr() == module.lm_head.weight[3:].data_ptr()
    assert torch.equal(module(INPUT_IDS).logits, expected_logits)


@pytest.mark.skipif(not is_linux(), reason="needs /proc")
@pytest.mark.parametrize("is_modified", [False, True])
def test_evicted_weights_keep_values_and_return_when_read(get_tiny_model, tmp_path, is_modified):
    model_directory = str(shutil.copytree(get_tiny_model(), tmp_path / "model"))
    module = load_model(model_directory, "cpu", "float32").module
    if is_modified:
        module.transformer.ln_f.weight.data *= 2

    def get_resident_bytes():
        mappings = psutil.Process().memory_maps()
        return sum(mapping.rss for mapping in mappings if mapping.path.startswith(model_directory))

    expected_logits = module(INPUT_IDS).logits
    assert get_resident_bytes() > 0
    memory.evict_mapped_weights(module.parameters())
    assert (get_resident_bytes() > 0) == is_modified
    assert torch.equal(module(INPUT_IDS).logits, expected_logits)
    assert get_resident_bytes() > 0
