"""A module that a custom decoder imports from its own directory."""


def call_generate(model, input_ids, attention_mask, max_new_tokens):
    return model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens)
