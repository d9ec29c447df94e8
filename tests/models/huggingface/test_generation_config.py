"""The generation config of the transformers module that custom decoders receive."""

import pytest
import torch

from nextword_bench.models.loader import load_model


@pytest.mark.slow
def test_config_is_saveable_and_has_no_default_top_k(get_tiny_model, tmp_path):
    module = load_model(get_tiny_model(), "cpu", "float32").module
    module.save_pretrained(tmp_path)
    assert (tmp_path / "generation_config.json").is_file()
    torch.manual_seed(0)
    prompts = torch.ones(300, 1, dtype=torch.long)
    output = module.generate(prompts, max_new_tokens=1, do_sample=True, temperature=9.0)
    assert len(output[:, 1].unique()) > 100  # transformers' default top_k would allow at most 50
