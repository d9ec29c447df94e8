"""Faulty custom decoders for an encoder-decoder."""


def truncate_translation(model, input_ids, attention_mask, max_new_tokens, eos_token_id):
    """Generate three correct tokens, and end every translation with the fourth."""
    output = model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=min(4, max_new_tokens))
    output[:, 4:] = eos_token_id
    return output


def omit_start_token(model, input_ids, attention_mask, max_new_tokens, eos_token_id):
    return model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens)[:, 1:]
