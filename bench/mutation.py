"""Measures which faulty decoders verification catches, and whether it rejects correct ones.

python bench/mutation.py [--model ...] [--dtype ...] [--decoder ...] [--kind ...] [--results FILE]

It runs the verification of `run` and `guard` in one process, without their timing and memory passes.
Each verdict is appended to the results file, and a second run skips the cases that are in it.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from nextword_bench import entry
from nextword_bench.config.case import Case
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.request import ignore_step
from nextword_bench.measurement.decoder_io import GenerateOutput
from nextword_bench.measurement.prepared_call import PreparedCall
from nextword_bench.tasks.generate import build_generate_workload
from nextword_bench.tasks.prompt_workload import GenerateWorkload
from nextword_bench.verification.probe_relay import ProbeRelay
from nextword_bench.verification.probe_runner import run_probe
from nextword_bench.verification.probes import Probe, ProbeResult
from nextword_bench.verification.reference_worker import ReferenceWorker
from nextword_bench.verification.schema import VerificationResult

MUTANTS_DIRECTORY = Path(__file__).resolve().with_name("mutants")
sys.path.insert(0, str(MUTANTS_DIRECTORY))
from variants import CORRECT, FAULTY, TOKENS_ONLY_SUFFIX  # noqa: E402

MODELS = ["EleutherAI/pythia-70m", "distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
DTYPES = ["float32", "bfloat16"]
# Each value is whether the decoder takes `logits_processor`.
BUILT_IN_DECODERS = {"cached": True, "fast": True, "ctranslate2": False}
KINDS = ["faulty", "correct"]
SIZES = {"device": "cpu", "batch": 4, "prompt_tokens": 4, "new_tokens": 4}
SAMPLE_COUNT = 2
MIN_CAUGHT_WITHOUT_PROCESSOR = 0.9


class MutationCase(NamedTuple):
    model: str
    dtype: str
    kind: str
    decoder: str
    takes_processor: bool

    @property
    def decoder_argument(self) -> str:
        if self.decoder in BUILT_IN_DECODERS:
            return self.decoder
        suffix = "" if self.takes_processor else TOKENS_ONLY_SUFFIX
        return f"{MUTANTS_DIRECTORY / 'variants.py'}:{self.decoder}{suffix}"


class Verdict(NamedTuple):
    status: str
    note: str


def list_cases(models: Sequence[str], dtypes: Sequence[str], kinds: Sequence[str]) -> Iterator[MutationCase]:
    for dtype, model, kind in product(dtypes, models, kinds):
        decoders = list(product(FAULTY if kind == "faulty" else CORRECT, (True, False)))
        decoders += [] if kind == "faulty" else BUILT_IN_DECODERS.items()
        yield from (MutationCase(model, dtype, kind, *decoder) for decoder in decoders)


load_shared_model = lru_cache(maxsize=2)(entry.load_model)  # in the case's dtype and in float32


class InProcessWorker:
    """Runs the probes of one case in this process, behind the interface of a worker."""

    def __init__(self, case: Case) -> None:
        self._case, self._model = case, load_shared_model(case.model, case.device, case.dtype)
        self._decoder = self._model.make_decoder(case.decoder)

    def get_proxy(self, timeout: float | None) -> Self:
        return self

    def run_probe(self, probe: Probe) -> ProbeResult:
        return run_probe(probe, self._case, self._model, self._decoder.decode)


@cache
def build_workload(workload_key: Case, reference: ReferenceWorker) -> GenerateWorkload:
    return build_generate_workload(workload_key, reference.load_causal_model(workload_key), SAMPLE_COUNT)


def run_samples(case: Case, workload: GenerateWorkload) -> dict[int, GenerateOutput]:
    """Return the output of the case's decoder for each timed sample."""
    model = load_shared_model(case.model, case.device, case.dtype)
    decoder, outputs = model.make_decoder(case.decoder), {}
    for sample in range(SAMPLE_COUNT):
        call = PreparedCall(case, model, decoder.decode, workload.get_input(sample))
        with call.enter_context():
            outputs[sample] = call.parse_output(call(ignore_step))
    return outputs


@cache
def run_reference_samples(workload_key: Case, reference: ReferenceWorker) -> dict[int, GenerateOutput]:
    return run_samples(workload_key, build_workload(workload_key, reference))


def verify_mutation(mutation_case: MutationCase, reference: ReferenceWorker, threads: int) -> Verdict:
    """Verify one decoder as `run` does, with the default settings except for `SIZES`."""
    decoder = (CORRECT | FAULTY).get(mutation_case.decoder, CORRECT["Cached"])
    flags = SIZES | {
        "model": mutation_case.model,
        "dtype": mutation_case.dtype,
        "threads": threads,
        "decoder": mutation_case.decoder_argument,
        "strategy": decoder.strategy,
        "stop_at_eos": decoder.stop_at_eos,
    }
    [case] = expand_suite(read_suite(None, flags), ["cpu"], threads)
    workload = build_workload(case.workload_key, reference)
    try:
        outputs = run_samples(case, workload)
    except UnsupportedError as error:
        return Verdict("skipped", str(error))
    inputs = {sample: workload.get_input(sample) for sample in outputs}
    relay = ProbeRelay(case, reference, lambda variant: nullcontext(InProcessWorker(variant)), math.inf)
    result = relay.verify_decoder(workload.pool, inputs, outputs, {})
    if mutation_case.kind == "correct" and result.status == "ok":
        # With `hf` among the decoders, only the check of the timed outputs changes.
        expected = run_reference_samples(case.workload_key, reference)
        step = reference.start_verification(case, workload.pool, inputs, outputs, expected)
        if isinstance(step, VerificationResult) and step.status != "ok":
            return Verdict(step.status, f"beside hf: {step.note}")
    return Verdict(result.status, result.note)


def read_verdicts(path: Path) -> dict[MutationCase, Verdict]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {MutationCase(*case): Verdict(*verdict) for case, verdict in map(json.loads, lines)}


def print_summary(cases: Sequence[MutationCase], verdicts: dict[MutationCase, Verdict]) -> bool:
    """Print the counts and every wrong verdict. Return whether all cases ran and met the targets."""
    measured = [case for case in cases if case in verdicts]
    meets_targets = len(measured) == len(cases)
    for takes_processor, min_fraction in ((True, 1), (False, MIN_CAUGHT_WITHOUT_PROCESSOR)):
        faulty = [
            case for case in measured if case.kind == "faulty" and case.takes_processor == takes_processor
        ]
        missed = [case for case in faulty if verdicts[case].status != "mismatch"]
        caught_count = len(faulty) - len(missed)
        meets_targets &= caught_count >= min_fraction * len(faulty)
        label = "with" if takes_processor else "without"
        print(f"Caught {label} logits_processor: {caught_count} of {len(faulty)}")
        print_cases("missed", missed, verdicts)
    correct = [case for case in measured if case.kind != "faulty" and verdicts[case].status != "skipped"]
    rejected = [case for case in correct if verdicts[case].status != "ok"]
    print(f"Correct decoders rejected: {len(rejected)} of {len(correct)}")
    print_cases("rejected", rejected, verdicts)
    skipped_count = sum(case.kind != "faulty" for case in measured) - len(correct)
    print(f"Unsupported, so skipped: {skipped_count}; not run yet: {len(cases) - len(measured)}")
    return meets_targets and not rejected


def print_cases(label: str, cases: Sequence[MutationCase], verdicts: dict[MutationCase, Verdict]) -> None:
    for case in cases:
        status, note = verdicts[case]
        print(f"  {label}: {case.decoder} on {case.model} in {case.dtype}: {status} {note}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--dtype", nargs="+", default=DTYPES)
    parser.add_argument("--kind", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument(
        "--decoder", nargs="+", choices=[*CORRECT, *BUILT_IN_DECODERS, *FAULTY], metavar="NAME"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("reports/mutation.jsonl"))
    parser.add_argument("--summary", action="store_true", help="run nothing, and summarize the results file")
    args = parser.parse_args()

    cases = list(list_cases(args.model, args.dtype, args.kind))
    cases = [case for case in cases if not args.decoder or case.decoder in args.decoder]
    verdicts = read_verdicts(args.results)
    pending = [case for case in cases if case not in verdicts and not args.summary]
    args.results.parent.mkdir(parents=True, exist_ok=True)
    reference = ReferenceWorker()
    for index, case in enumerate(pending, 1):
        verdicts[case] = verify_mutation(case, reference, args.threads)
        print(f"{index}/{len(pending)}", *case, verdicts[case].status, file=sys.stderr)
        with args.results.open("a", encoding="utf-8") as file:
            print(json.dumps([case, verdicts[case]]), file=file)
    return 0 if print_summary(cases, verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
