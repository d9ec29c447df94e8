"""A custom decoder that runs GPT-2 or Llama in llama.cpp. It must be built for the CPU that runs it:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf

It calls the C API directly, as llama-bench does, because the class `llama_cpp.Llama` adds work to each token.
With 16-bit weights or a 16-bit KV cache, llama.cpp also rounds activations, so it needs `--min-agreement`.
"""

import random
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import torch
from llama_cpp._logger import set_verbose

from nextword_bench.errors import UnsupportedError, UsageError

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def get_ggml_type(parameter, name):
    """Return the ggml type that the value `name` of the keyword `parameter` selects."""
    if name not in DTYPES:
        raise UsageError(f"{parameter}={name} is not supported; use one of {', '.join(DTYPES)}")
    return gguf.GGMLQuantizationType[name]


def add_gpt2_metadata(writer, config):
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)


def convert_gpt2_weight(name, weight, config):
    """Transpose the matrices of the blocks, which transformers stores as [inputs, outputs]."""
    return weight.T if ".h." in name and weight.ndim == 2 else weight


def add_llama_metadata(writer, config):
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        raise UnsupportedError(f"this adapter does not convert the rope_type {rope['rope_type']}")
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])


def convert_llama_weight(name, weight, config):
    """Reorder each head's rows: transformers rotates features i and i + head_dim / 2, ggml i and i + 1."""
    if ".q_proj." in name or ".k_proj." in name:
        return weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return weight


CONVERTERS = {
    "gpt2": (add_gpt2_metadata, convert_gpt2_weight),
    "llama": (add_llama_metadata, convert_llama_weight),
}


def write_gguf(model, path, matrix_type):
    """Write `model` to the GGUF file `path`, without a tokenizer because the harness uses token ids."""
    config = model.config
    if config.model_type not in CONVERTERS:
        raise UnsupportedError(f"this adapter converts {' and '.join(CONVERTERS)}, not {config.model_type}")
    add_metadata, convert_weight = CONVERTERS[config.model_type]
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    add_metadata(writer, config)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = convert_weight(name, parameter.detach(), config)
        ggml_type = matrix_type if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        raw_bytes = weight.to(DTYPES[ggml_type.name]).contiguous().view(torch.uint8).numpy()
        writer.add_tensor(name_map.get_name(name, (".weight", ".bias")), raw_bytes, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def create_sampler(do_sample, temperature, top_k, top_p):
    """Return a chain of llama.cpp's samplers, in the order in which `generate` applies them."""
    if do_sample:
        samplers = [
            llama_cpp.llama_sampler_init_top_k(top_k),  # commutes with the temperature
            llama_cpp.llama_sampler_init_temp(temperature),
            llama_cpp.llama_sampler_init_top_p(top_p, 1),
            llama_cpp.llama_sampler_init_dist(random.getrandbits(31)),
        ]
    else:
        samplers = [llama_cpp.llama_sampler_init_greedy()]
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for sampler in samplers:
        llama_cpp.llama_sampler_chain_add(chain, sampler)
    return chain


class Llama:
    """A decoder for a batch of one row. The keywords of `__init__` are set with `--param`.

    Args:
        weights: The type of the matrices: F32, F16 or BF16.
        kv_cache: The type of the keys and values. By default it is F32 with F32 weights, and otherwise F16.
        flash_attention: Whether to use llama.cpp's fused attention kernel.
        micro_batch: The number of prompt tokens in one pass, which llama.cpp calls `n_ubatch`.
    """

    def __init__(self, model, weights="F32", kv_cache=None, flash_attention=True, micro_batch=512):
        set_verbose(False)
        llama_cpp.llama_backend_init()
        cache_type = get_ggml_type("kv_cache", kv_cache or ("F32" if weights == "F32" else "F16"))
        model_parameters = llama_cpp.llama_model_default_params()
        model_parameters.n_gpu_layers = 0
        # The file stays memory-mapped, which Windows does not allow to be deleted.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            path = Path(directory, "model.gguf")
            write_gguf(model, path, get_ggml_type("weights", weights))
            self.model = llama_cpp.llama_model_load_from_file(bytes(path), model_parameters)
        if not self.model:
            raise RuntimeError("llama.cpp could not load the converted model; see its standard error")
        self.context = None
        self.context_parameters = parameters = llama_cpp.llama_context_default_params()
        parameters.n_threads = parameters.n_threads_batch = torch.get_num_threads()
        parameters.type_k = parameters.type_v = cache_type
        parameters.flash_attn_type = int(flash_attention)
        parameters.n_ubatch = micro_batch
        parameters.no_perf = True

    def __call__(self, input_ids, max_new_tokens, tick, do_sample=False, temperature=1.0, top_k=0, top_p=1.0):
        if len(input_ids) != 1:
            raise UnsupportedError("this adapter decodes one row at a time; use --batch 1")
        (tokens,) = input_ids.tolist()
        context = self.reset_context(len(tokens) + max_new_tokens)
        sampler = create_sampler(do_sample, temperature, top_k, top_p)
        token_buffer = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(token_buffer, len(tokens))
        try:
            for _ in range(max_new_tokens):
                if status := llama_cpp.llama_decode(context, batch):
                    raise RuntimeError(f"llama_decode returned the status {status}")
                tokens.append(llama_cpp.llama_sampler_sample(sampler, context, -1))
                token_buffer[0], batch.n_tokens = tokens[-1], 1
                tick()
        finally:
            llama_cpp.llama_sampler_free(sampler)
        return torch.tensor([tokens])

    def reset_context(self, token_count):
        """Return an empty context for `token_count` tokens. As in llama-bench, it is sized to the call."""
        if self.context and token_count <= llama_cpp.llama_n_batch(self.context):
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
            return self.context
        if self.context:
            llama_cpp.llama_free(self.context)
        parameters = self.context_parameters
        parameters.n_ctx = parameters.n_batch = -(-token_count // 256) * 256  # llama.cpp pads to 256 too
        self.context = llama_cpp.llama_init_from_model(self.model, parameters)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not create a context for {token_count} tokens")
        return self.context
