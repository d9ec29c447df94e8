"""Prints how far processes that run the same code differ, from the pairs.csv files of guards.

python bench/process_spread.py PAIRS_CSV [PAIRS_CSV ...]

The trials of one case and metric are pooled over the files, so pass only guards of unchanged code.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from nextword_bench.guard.trial_timings import Trial, estimate_process_sd

TIME_COLUMNS = ["base_ms", "new_ms", "base_waited_ms", "new_waited_ms"]


def read_trials(file_names: Sequence[str]) -> dict[str, list[Trial]]:
    """Return the trials in `file_names`, by their case and metric."""
    trials: defaultdict[str, list[Trial]] = defaultdict(list)
    for file_name in file_names:
        for (case_id, metric, _), rows in pd.read_csv(file_name).groupby(["case", "metric", "bout"]):
            pairs = [segments[TIME_COLUMNS].to_numpy(dtype=float) for _, segments in rows.groupby("pair")]
            trials[f"{case_id} {metric}"].append(Trial(pairs))
    return trials


def main(file_names: Sequence[str]) -> None:
    if not file_names:
        sys.exit(__doc__)
    print("The standard deviation of the time ratio:\ntrials  between processes  between pairs")
    for name, trials in read_trials(file_names).items():
        process_sd, pair_sd = estimate_process_sd(trials)
        print(f"{len(trials):6}  {process_sd:17.1%}  {pair_sd:13.1%}  {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
