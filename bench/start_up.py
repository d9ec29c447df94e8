"""Compares the warm start-up time of `fast` with that of `cached`, in interleaved commands.

Any arguments go to `nextword-bench generate`, such as `--model HuggingFaceTB/SmolLM2-135M-Instruct`.
"""

import statistics
import subprocess
import sys
import time

ROUND_COUNT = 5
MAX_OVERHEAD_S = 3


def time_start_up(decoder: str) -> float:
    command = [sys.executable, "-m", "nextword_bench", "generate", "Hi", "--new-tokens", "1", *sys.argv[1:]]
    start_time = time.perf_counter()
    subprocess.run([*command, "--decoder", decoder], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main() -> bool:
    time_start_up("fast")  # compiles the kernels, unless they are cached
    rounds = [(time_start_up("cached"), time_start_up("fast")) for _ in range(ROUND_COUNT)]
    overhead_s = statistics.median(fast_s - cached_s for cached_s, fast_s in rounds)
    cached_s, fast_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"cached {cached_s:.1f} s, fast {fast_s:.1f} s: {overhead_s:+.1f} s")
    return overhead_s > MAX_OVERHEAD_S


if __name__ == "__main__":
    sys.exit(main())
