"""Adapters from Hugging Face checkpoints to the model protocol."""
