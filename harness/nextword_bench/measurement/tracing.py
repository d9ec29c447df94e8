"""Records torch.profiler's events in its documented Chrome trace format."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, supported_activities

TraceEvent = dict[str, Any]


@contextmanager
def record_trace(device: str = "cpu", *, profile_memory: bool = False) -> Iterator[list[TraceEvent]]:
    """Profile this block, and yield a list that receives its events when the block ends."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # only between cycles, and there is one
    events: list[TraceEvent] = []
    activities = {ProfilerActivity.CPU} if device == "cpu" else supported_activities()
    with profile(activities=activities, profile_memory=profile_memory) as profiler:
        yield events
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        events.extend(json.loads(path.read_bytes())["traceEvents"])  # the other keys name the host
