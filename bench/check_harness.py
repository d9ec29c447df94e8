"""Checks the harness's measurements against workloads of known cost. Run it on an idle machine.

python bench/check_harness.py [CHECK ...]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch
from transformers import AutoModelForCausalLM

import nextword_bench as nb
from decoders.known import RELAY_SOCKET, SPIN_MS
from nextword_bench.measurement.statistics import estimate_paired_ratio
from nextword_bench.models.huggingface.hub import locate_checkpoint
from nextword_bench.system.resources import count_usable_cores

BENCH_DIRECTORY = Path(__file__).resolve().parent
KNOWN_COST_DECODERS = BENCH_DIRECTORY / "decoders" / "known.py"
COMMAND = [sys.executable, "-m", "nextword_bench"]
MODEL = "distilgpt2"
KV_BYTES_PER_TOKEN = 6 * 2 * 768 * 4  # layers, keys and values, width, float32

type CheckResults = Iterator[tuple[bool, str]]  # whether a target is met, and the measured value


def run_benchmark(**flags: Any) -> pd.DataFrame:
    table = nb.run(**{"model": MODEL, "device": "cpu"} | flags)
    assert set(table.status) == {"ok"}, set(table.note)
    return table


def read_latencies(directory: str, case_pattern: str = "") -> list[float]:
    samples = pd.read_csv(Path(directory, "samples.csv"))
    return list(samples.value[(samples.metric == "latency_ms") & samples.case.str.contains(case_pattern)])


def check_plain_loop() -> CheckResults:
    """Time `generate` in this process between the harness's samples, with the harness suspended."""
    torch.set_num_threads(count_usable_cores())
    model = AutoModelForCausalLM.from_pretrained(locate_checkpoint(MODEL))
    samples = 40
    reported: list[float] = []
    plain: list[float] = []
    flags = f"--model {MODEL} --device cpu --new-tokens 16 --min-agreement 0 --samples {samples}".split()
    for _ in range(3):  # processes differ a little
        with Listener(RELAY_SOCKET) as listener:
            harness = psutil.Popen(
                [*COMMAND, "run", *flags, "--decoder", "hf", f"{KNOWN_COST_DECODERS}:relay_call"],
                stdout=subprocess.DEVNULL,
            )
            calls = [_time_plain_call(listener, harness, model) for _ in range(samples + 2)]
            harness.wait()
        plain += calls[1:-1]  # without the first call and the one for memory
        reported += read_latencies("reports/latest", "/hf/")
    ratio = estimate_paired_ratio(reported, plain)
    yield (
        abs(ratio.value - 1) <= 0.03,
        f"reported latency / a plain loop's: {ratio.value:.3f} ({ratio.low:.3f}-{ratio.high:.3f}), "
        f"medians {statistics.median(reported):.1f} and {statistics.median(plain):.1f} ms; limit 3%",
    )


@torch.inference_mode()
def _time_plain_call(listener: Listener, harness: psutil.Process, model: Any) -> float:
    with listener.accept() as relay:
        tokens = torch.tensor(relay.recv())
        settings = {"attention_mask": torch.ones_like(tokens), "eos_token_id": None, "pad_token_id": 0}
        processes = [harness, *harness.children(recursive=True)]
        running_processes = [process for process in processes if process.status() != "stopped"]
        for process in running_processes:
            process.suspend()
        start = time.perf_counter()
        model.generate(tokens, max_new_tokens=16, **settings)
        latency_ms = (time.perf_counter() - start) * 1e3
        time.sleep(0.1)  # until this process's OpenMP threads have stopped spinning
        for process in running_processes:
            process.resume()
        relay.send(None)
    return latency_ms


def check_spin() -> CheckResults:
    table = run_benchmark(
        decoder=f"{KNOWN_COST_DECODERS}:busy_wait", min_agreement=0, new_tokens=1, samples=10
    )
    measured = table[table.metric == "latency_ms"].value.item()
    yield (
        abs(measured / SPIN_MS - 1) <= 0.02,
        f"a spin of {SPIN_MS} ms reads {measured:.2f} ms; within 2% expected",
    )


def check_spikes() -> CheckResults:
    decoders = [f"{KNOWN_COST_DECODERS}:allocate_200_mb", f"{KNOWN_COST_DECODERS}:allocate_8_mb"]
    table = run_benchmark(
        decoder=decoders, min_agreement=0, prompt_tokens=1, new_tokens=1, samples=1, seed=range(20)
    )
    for decoder, size, tolerance_mb in zip(decoders, (200, 8), (10, 1), strict=True):
        measured = table[(table.decoder == decoder) & (table.metric == "decode_memory_mb")].value
        hit_count = int(((measured - size).abs() <= tolerance_mb).sum())
        yield (
            hit_count == 20,
            f"a spike of {size} MB reads {measured.min():.2f} to {measured.max():.2f} MB, "
            f"{hit_count} times in 20 within {tolerance_mb} MB",
        )


def check_kv_cache() -> CheckResults:
    """Compare the peak memory at two lengths, which cancels the logits, with the size of the KV cache."""
    short_length, long_length = 32, 160
    table = run_benchmark(batch=[1, 8], prompt_tokens=1, new_tokens=[short_length, long_length], samples=1)
    peaks = table[table.metric == "decode_memory_mb"].set_index(["batch", "new_tokens"]).value
    for batch in (1, 8):
        growth_mb = peaks[batch, long_length] - peaks[batch, short_length]
        expected_bytes = batch * (long_length - short_length) * KV_BYTES_PER_TOKEN
        yield (
            abs(growth_mb * 1e6 / expected_bytes - 1) <= 0.15,
            f"batch {batch}, {short_length} to {long_length} tokens: the peak grows by {growth_mb:.1f} MB; "
            f"the KV cache is calculated to grow by {expected_bytes / 1e6:.1f} MB",
        )


def check_overhead() -> CheckResults:
    wall_s = _time_command("run", str(BENCH_DIRECTORY / "six.toml"))
    timed_s = sum(read_latencies("reports/latest")) / 1e3
    yield (
        wall_s <= 2.2 * timed_s,
        f"six cases take {wall_s:.1f} s, {wall_s / timed_s:.2f} times their {timed_s:.1f} s of timed calls; "
        "at most 2.2 expected",
    )


def check_fair_baselines() -> CheckResults:
    for decoder, baseline in (("cached", "hf"), ("naive", "hf-nocache")):
        grid = {"strategy": ["greedy", "num_beams=3", "top_p=0.9"], "batch": [1, 4]}
        table = run_benchmark(
            decoder=[baseline, decoder], baseline=baseline, prompt_tokens=8, new_tokens=8, samples=10, **grid
        )
        rows = table[(table.decoder == decoder) & (table.metric == "speedup")]
        worst = rows.loc[rows.value.idxmin()]
        yield (
            bool((rows.high >= 1).all()),
            f"{decoder} over {baseline}, {len(rows)} cases: up to {rows.value.max():.2f}x, and at worst "
            f"{worst.value:.2f}x ({worst.low:.2f}-{worst.high:.2f}) "
            f"with {worst.strategy}, batch {worst.batch}",
        )


def check_help_time() -> CheckResults:
    wall_s = statistics.median(_time_command("--help") for _ in range(9))
    yield wall_s <= 0.3, f"--help takes {wall_s:.2f} s; at most 0.3 expected"


def _time_command(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


CHECKS: list[Callable[[], CheckResults]] = [
    check_help_time,
    check_spin,
    check_spikes,
    check_kv_cache,
    check_overhead,
    check_fair_baselines,
    check_plain_loop,
]


def main(names: list[str]) -> int:
    checks = {check.__name__.removeprefix("check_"): check for check in CHECKS}
    if not checks.keys() >= set(names):
        sys.exit(f"choose from {', '.join(checks)}")
    miss_count = 0
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        for name in names or checks:
            for is_met, message in checks[name]():
                miss_count += not is_met
                print(f"{'met ' if is_met else 'MISS'}  {message}", flush=True)
    return min(miss_count, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
