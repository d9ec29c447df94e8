"""Tests of the decoders' accelerator branches, on a fake device. They cannot cover CUDA's own calls."""

import random
from dataclasses import replace

import pytest
import torch

from decoder_checks import make_random_strategy
from fake_accelerator import DEVICE, FakeAcceleratorMode, FakeDeviceTensor, move_to_fake_device
from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.models.loader import load_model
from tiny_translators import save_tiny_translator


def load_on_fake_device(model_directory):
    model = load_model(model_directory, "cpu", "float32")
    move_to_fake_device(model.module)
    model.device = str(DEVICE)
    return model


@torch.inference_mode()
def decode_random_request(decoder, model, seed, end_tokens=()):
    generator = random.Random(seed)
    prompts = [
        generator.choices(range(3, 200), k=generator.randint(1, 6)) for _ in range(generator.randint(1, 3))
    ]
    request = GenerationRequest.from_prompts(
        model, prompts, 7, make_random_strategy(generator), stop_at_eos=False
    )
    torch.manual_seed(seed)
    return decoder(replace(request, end_tokens=end_tokens), ignore_step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "decoder_name"), [("gpt2", "cached"), ("gpt2", "fast"), ("t5", "cached")]
)
def test_output_matches_cpu_and_stays_on_device(get_tiny_model, tmp_path, architecture, decoder_name):
    if architecture == "t5":
        save_tiny_translator(architecture, tmp_path)
        model_directory = str(tmp_path)
    else:
        model_directory = get_tiny_model()
    host_model = load_model(model_directory, "cpu", "float32")
    device_model = load_on_fake_device(model_directory)
    reference = make_decoder("cached", host_model)
    with FakeAcceleratorMode():
        decoder = make_decoder(decoder_name, device_model)
    for seed in range(6):
        end_tokens = tuple(decode_random_request(reference, host_model, seed)[:, -5].tolist()[: seed % 4])
        expected = decode_random_request(reference, host_model, seed, end_tokens)
        with FakeAcceleratorMode():
            actual = decode_random_request(decoder, device_model, seed, end_tokens)
        assert isinstance(actual, FakeDeviceTensor)
        assert actual.tolist() == expected.tolist(), seed


@pytest.mark.parametrize("decoder_name", ["cached", "fast"])
@pytest.mark.parametrize("strategy", ["top_p=0.9,top_k=5,repetition_penalty=1.2", "num_beams=2"])
@torch.inference_mode()
def test_steps_never_synchronize(get_tiny_model, decoder_name, strategy):
    model = load_on_fake_device(get_tiny_model())
    counts_by_step = []
    with FakeAcceleratorMode() as mode:
        request = GenerationRequest.from_prompts(
            model, [[1, 2, 3]], 6, Strategy.parse(strategy), stop_at_eos=False
        )
        make_decoder(decoder_name, model)(request, lambda: counts_by_step.append(mode.synchronize_count))
        request.tokens.tolist()  # shows that a synchronization would have been counted
    assert counts_by_step == [counts_by_step[0]] * 6
    assert mode.synchronize_count > counts_by_step[0]


@pytest.mark.parametrize(("decoder_name", "step_count"), [("cached", 2), ("naive", 2), ("fast", 5)])
@torch.inference_mode()
def test_only_fast_steps_past_end_token_and_output_omits_it(get_tiny_model, decoder_name, step_count):
    model = load_on_fake_device(get_tiny_model())
    steps = []
    with FakeAcceleratorMode():
        request = GenerationRequest.from_prompts(
            model, [[1, 2, 3]], 20, Strategy(no_repeat_ngram_size=1), stop_at_eos=False
        )
        expected = make_decoder(decoder_name, model)(request, ignore_step).tolist()[0][:5]
        request = replace(request, end_tokens=(expected[-1],))
        assert make_decoder(decoder_name, model)(request, lambda: steps.append(None)).tolist() == [expected]
    assert len(steps) == step_count


def test_fake_device_rejects_mixed_devices():
    with FakeAcceleratorMode(), pytest.raises(AssertionError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
