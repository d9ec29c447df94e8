"""The result directory and the metrics derived from its samples. This package does not import torch."""
