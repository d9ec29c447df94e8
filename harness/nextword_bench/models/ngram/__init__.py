"""N-gram models. `counting` and `smoothing` build a `trie`, which `kernels` search and `model` wraps."""
