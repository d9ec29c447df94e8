"""Readers for corpora, prompts, translation pairs and suites, and word segmentation."""
