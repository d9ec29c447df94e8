"""Regression detection: `guard` interleaves two source revisions, and `compare` reads two stored runs."""
