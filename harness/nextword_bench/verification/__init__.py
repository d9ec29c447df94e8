"""Checks that a decoder computes what the reference does."""
