"""Profiles of a case's time and memory. Values measured here are never reported as benchmark results."""
