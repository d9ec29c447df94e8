"""LSTM language models: four architectures, their training, and the built-in model."""
