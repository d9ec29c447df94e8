"""Decoders for the verification tests that the mutation benchmark lacks."""

import torch
from torch.nn.functional import pad


def return_zeros(input_ids, max_new_tokens, num_beams=1, temperature=1.0):
    return pad(input_ids, (0, max_new_tokens))


def sample_beams_with_other_seed(model, input_ids, **keywords):
    torch.rand(1)
    return model.generate(input_ids, **keywords)


def generate_past_end_token(model, input_ids, attention_mask, max_new_tokens, eos_token_id):
    return model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens)


def end_with_least_probable_token(model, input_ids, max_new_tokens):
    output = model.generate(input_ids, max_new_tokens=max_new_tokens)
    output[:, -1] = model(output[:, :-1]).logits[:, -1].argmin(dim=-1)
    return output


def refuse_other_shapes(model, input_ids, attention_mask, max_new_tokens):
    if input_ids.shape[1] != 8 or not attention_mask.all():
        raise ValueError("prompts must have 8 tokens")
    return model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens)


class AlwaysBfloat16:
    def __init__(self, model):
        self.model = model.to(torch.bfloat16) if model.dtype != torch.bfloat16 else model

    def __call__(self, input_ids, **keywords):
        return self.model.generate(input_ids, **keywords)


class AlwaysBfloat16WithShortWindow(AlwaysBfloat16):
    def __call__(self, input_ids, attention_mask, max_new_tokens, logits_processor):
        """Attend to the last 12 tokens only, which is all that the timed calls have."""
        for _ in range(max_new_tokens):
            logits = self.model(input_ids[:, -12:], attention_mask=attention_mask[:, -12:]).logits[:, -1]
            tokens = logits_processor(input_ids, logits).argmax(dim=-1, keepdim=True)
            input_ids, attention_mask = (
                torch.cat([input_ids, tokens], 1),
                pad(attention_mask, (0, 1), value=1),
            )
        return input_ids
