"""Validated configuration: cases, suites, strategies, metrics, thresholds and input limits."""
