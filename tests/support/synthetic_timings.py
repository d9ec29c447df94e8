"""Simulated timings for the guard's statistics."""

import numpy as np

from nextword_bench.guard.trial_timings import Trial


def simulate_trial(rng, pair_count, factor=1.0, noise=0.038, new_wait=0.0):
    """Return a trial of single-segment calls, in which the new revision is `factor` times as slow.

    `noise` is the standard deviation of a pair's log-ratio. `new_wait` is a constant scheduler wait of the
    new revision, as a fraction of a call.
    """
    compute_ms = 400 * np.exp(rng.normal(0, noise / 2**0.5, (pair_count, 2)))
    compute_ms[:, 1] *= factor * np.exp(rng.normal(0, 0.01))
    waits_ms = compute_ms * [0, new_wait]
    return Trial(list(np.hstack([compute_ms + waits_ms, waits_ms])[:, None]))
