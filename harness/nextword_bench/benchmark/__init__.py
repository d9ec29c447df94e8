"""The `run` command's planning, scheduling and sampling, and the session that every command measures with."""
