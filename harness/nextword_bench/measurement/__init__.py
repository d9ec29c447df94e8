"""Instruments that run in a worker: the timer, memory readings and counters."""
