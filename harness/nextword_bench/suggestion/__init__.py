"""Whole-word suggestion from any model, as on a predictive keyboard. This package does no measurement."""
