"""The algorithms that turn a model's logits into tokens. This package does no measurement."""
