"""Reports on result directories. This package only reads measurements, and it does not import torch.

Data flows one way. `result_group` loads the cases; `analysis`, `history`, `provenance` and `verdicts` derive
the typed values of `findings`; `ranking` orders the cases of each comparison for its `leaderboard`; `builder`
collects both in a `Report`; `status`, `messages` and `tables` format it; and `terminal`, `markdown` and
`rendering` lay it out.
"""
