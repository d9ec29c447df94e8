"""The `history` command, which finds the commits of a range at which a metric changed."""
