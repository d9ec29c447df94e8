"""A user's own `nn.Module`, named as `FILE.py:NAME`, behind the model protocol."""
