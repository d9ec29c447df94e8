"""The units and descriptions of the metrics, and the rules by which they regress."""

from typing import NamedTuple


class Metric(NamedTuple):
    """The unit of a metric as `results.csv` spells it, and its description for the report."""

    unit: str
    description: str


METRICS = {
    "latency_ms": Metric("ms", "One whole call, or one prediction from text to words; the median."),
    "latency_p95_ms": Metric(
        "ms", "The 95th percentile of the latency, warm-up calls included, from 20 calls on."
    ),
    "ttft_ms": Metric("ms", "The time to the first new token; the median."),
    "tpot_ms": Metric("ms", "The time of each later token: (latency - ttft) / (new tokens - 1)."),
    "tokens_per_s": Metric("tokens/s", "New tokens returned, over all rows, / latency."),
    "speedup": Metric(
        "x",
        "The baseline's latency / this one's in each pair of interleaved calls; the Hodges-Lehmann estimate "
        "(a robust median) of those ratios. It can differ from the ratio of the two median latencies.",
    ),
    "speedup_over_naive": Metric("x", "The speedup with naive as the baseline."),
    "agreement": Metric(
        "share", "The fraction of tokens that the reference would have chosen after the same prefix."
    ),
    "verified_tokens": Metric("tokens", "The tokens on which agreement was checked, timed and untimed."),
    "load_s": Metric("s", "Loading the model and setting up the decoder."),
    "first_call_ms": Metric("ms", "The first call, with any compiling."),
    "model_size_mb": Metric("MB", "The bytes of the model's own arrays."),
    "vocabulary_size": Metric("tokens", "The number of tokens in the model's vocabulary."),
    "train_s": Metric("s", "The time that training the model took."),
    "train_words": Metric("words", "The words that the model was trained on."),
    "model_memory_mb": Metric("MB", "The memory that the loaded, warmed model and decoder add."),
    "decode_memory_mb": Metric("MB", "The peak memory during one call - model_memory_mb."),
    "post_prefill_memory_mb": Metric("MB", "The peak memory after the first token - model_memory_mb."),
    "memory_growth_mb": Metric(
        "MB/call", "The sustained growth of resident memory from call to call, under guard."
    ),
    "reserved_memory_mb": Metric(
        "MB", "The peak memory that an accelerator's allocator reserved during one call."
    ),
    "energy_j_per_token": Metric(
        "J/token", "The whole GPU's energy during repeated calls / the new tokens of all rows."
    ),
    "forward_calls": Metric("calls", "Forward passes of the model in one call, without a draft model's."),
    "draft_forward_calls": Metric("calls", "Forward passes of the draft model in one call."),
    "tokens_fed": Metric("tokens", "Tokens fed to the model in one call, over all rows, padding included."),
    "recompilations": Metric("graphs", "Graphs that torch.compile compiled inside timed calls."),
    "draft_acceptance": Metric("share", "Accepted draft tokens / all draft tokens, in speculative decoding."),
    "bandwidth_share": Metric(
        "share", "(weight bytes + KV cache bytes) / tpot, over the measured bandwidth."
    ),
    "logprob": Metric("nats/token", "The mean log-probability of a new token."),
    "repetition": Metric("share", "The fraction of the output's 4-grams that came earlier in it."),
    "words": Metric("words", "The words of the text that were scored."),
    "top1": Metric(
        "share", "The fraction of words that were the first suggestion, before any of their letters."
    ),
    "top3": Metric("share", "The fraction of words among the first three suggestions, before any letter."),
    "keystroke_savings": Metric(
        "share",
        "1 - keys pressed / characters, where taking one of 3 suggestions costs a key and adds the space.",
    ),
    "kl_divergence": Metric(
        "nats/token", "KL(float32 reference || decoder) on teacher-forced text; the mean over tokens."
    ),
    "kl_divergence_p99": Metric("nats/token", "The 99th percentile of the same divergence over tokens."),
    "top1_agreement": Metric(
        "share", "The fraction of teacher-forced tokens at which the top token is the float32 reference's."
    ),
    "perplexity": Metric(
        "per token",
        "exp(mean loss), per the model's own token: comparable only within one vocabulary.",
    ),
    "perplexity_ratio": Metric("x", "The perplexity / the float32 reference's, on the same tokens."),
    "oov_rate": Metric("share", "The fraction of the model's tokens that were outside its vocabulary."),
    "bits_per_byte": Metric(
        "bits/byte", "The text's loss in bits / its UTF-8 bytes. Given only for lossless tokenizers."
    ),
    "bleu": Metric("points", "sacrebleu's corpus BLEU against the references, from 0 to 100."),
    "chrf": Metric("points", "sacrebleu's corpus chrF against the references, from 0 to 100."),
}
# A report derives these from the stored metrics.
REPORT_METRICS = METRICS | {
    "total_memory_mb": Metric("MB", "model_memory_mb + decode_memory_mb."),
    "post_prefill_total_mb": Metric("MB", "model_memory_mb + post_prefill_memory_mb."),
    "extra_memory_mb": Metric("MB", "model_memory_mb + decode_memory_mb, minus the same for the baseline."),
}
_RECORDED_METRIC = Metric("", "The weighted mean of what the decoder passed to record_metric in timed calls.")


def is_recorded_metric(name: str) -> bool:
    """Return whether `name` is not built in, and so can only come from a decoder's `record_metric`."""
    return name not in REPORT_METRICS


def get_metric(name: str) -> Metric:
    """Return the unit and the description of the built-in or recorded metric `name`."""
    return REPORT_METRICS.get(name, _RECORDED_METRIC)


class RegressionRule(NamedTuple):
    """The default threshold, the direction and the noise floor of a guarded metric."""

    threshold: float  # the tolerated degradation, as a fraction of the base value
    higher_is_better: bool = False
    noise_floor: float = 0.0  # the largest absolute change that is ignored, in the metric's unit


DEFAULT_TIME_THRESHOLD = 0.05
TIME_METRICS = ("latency_ms", "ttft_ms")
ENERGY_METRIC = "energy_j_per_token"
PROCESS_MEMORY_METRICS = ("model_memory_mb", "decode_memory_mb")
REGRESSION_RULES = {
    **dict.fromkeys(TIME_METRICS, RegressionRule(DEFAULT_TIME_THRESHOLD)),
    "model_size_mb": RegressionRule(0.1),
    "model_memory_mb": RegressionRule(0.1, noise_floor=2.0),
    "decode_memory_mb": RegressionRule(0.1, noise_floor=0.5),
    "post_prefill_memory_mb": RegressionRule(0.1, noise_floor=0.5),
    "memory_growth_mb": RegressionRule(0.1, noise_floor=0.2),
    "forward_calls": RegressionRule(0.05),
    "draft_forward_calls": RegressionRule(0.05),
    "tokens_fed": RegressionRule(0.05),
    **dict.fromkeys(
        ("agreement", "top1", "top3", "keystroke_savings"), RegressionRule(0.01, higher_is_better=True)
    ),
    **dict.fromkeys(("bleu", "chrf"), RegressionRule(0.01, higher_is_better=True)),
    **dict.fromkeys(("perplexity", "perplexity_ratio", "bits_per_byte"), RegressionRule(0.01)),
    # The noise floors exceed the divergence of an exact decoder, which is float32 rounding error.
    "kl_divergence": RegressionRule(0.1, noise_floor=1e-5),
    "kl_divergence_p99": RegressionRule(0.1, noise_floor=1e-4),
    "top1_agreement": RegressionRule(0.01, higher_is_better=True),
}
