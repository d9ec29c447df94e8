"""The arguments, the progress bar and the output of `train lstm`."""

import argparse
import math
from contextlib import nullcontext, redirect_stdout
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

lazy from rich.console import Console
lazy from rich.progress import Progress

from nextword_bench.cli import train_corpus
from nextword_bench.errors import UsageError
from nextword_bench.models.lstm.config import (
    CHAR_TRAINING_CONFIG,
    LstmConfig,
    LstmKind,
    StoppingCriteria,
    TrainingConfig,
)
from nextword_bench.system.filesystem import check_writable
from nextword_bench.system.paths import expand_user
lazy from nextword_bench.models.lstm.job import TrainingJob
lazy from nextword_bench.models.lstm.memory_estimate import (
    check_training_memory,
    compute_size_bytes,
    shrink_config_to_size,
)
lazy from nextword_bench.models.tokenization import build_tokenizer
lazy from nextword_bench.system.process_group import ProcessGroup, get_process_group
lazy from nextword_bench.system.resources import get_available_memory_bytes

_ESTIMATE_AFTER_S = 15  # the training time after which the total duration is estimated
_STOP_MESSAGES = {
    "epochs": "the last epoch is done",
    "patience": "the validation text stopped improving",
    "budget": "the time budget is spent",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_network_arguments(parser.add_argument_group("network"))
    _add_optimization_arguments(parser.add_argument_group("optimization"))
    _add_stopping_arguments(parser.add_argument_group("stopping and resuming"))


def main(args: argparse.Namespace) -> int:
    # Join first, so that the other ranks are notified if this one cannot read the corpus.
    process_group = get_process_group()
    with redirect_stdout(None) if process_group.rank else nullcontext():
        _train_and_save(args, process_group)
    return 0


def _add_network_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--kind",
        choices=get_args(LstmKind),
        default=LstmConfig.kind,
        help="stacked (default): LSTMs with recurrent state; window: a bidirectional LSTM below an LSTM, on "
        "the last few words; attention: window, with attention over the words; char: stacked, on characters",
    )
    group.add_argument(
        "--window",
        type=int,
        choices=(1, 3, 6),
        help=f"the context length of window and attention (default: {LstmConfig.window})",
    )
    _add_numeric_argument(group, "--width", LstmConfig.width, "the size of the embeddings and hidden layers")
    _add_numeric_argument(group, "--layers", LstmConfig.layers, "the number of layers of stacked and char")


def _add_optimization_arguments(group: argparse._ArgumentGroup) -> None:
    defaults, char_defaults = TrainingConfig(), CHAR_TRAINING_CONFIG
    for flag, default, description in (
        ("--learning-rate", defaults.learning_rate, "the learning rate of AdamW"),
        ("--dropout", defaults.dropout, f"the dropout rate; {char_defaults.dropout} for char"),
        ("--weight-decay", defaults.weight_decay, f"the weight decay; {char_defaults.weight_decay} for char"),
        ("--batch-tokens", defaults.batch_tokens, "tokens per step"),
        ("--seed", defaults.seed, "the random seed for initialization, shuffling and dropout"),
    ):
        _add_numeric_argument(group, flag, default, description)


def _add_stopping_arguments(group: argparse._ArgumentGroup) -> None:
    _add_numeric_argument(group, "--epochs", StoppingCriteria.epochs, "the maximum number of epochs")
    _add_numeric_argument(
        group, "--patience", StoppingCriteria.patience, "stop after N epochs without a lower validation loss"
    )
    group.add_argument(
        "--budget", dest="budget_s", type=float, metavar="S", help="stop after S seconds of training in total"
    )
    group.add_argument(
        "--checkpoint",
        type=expand_user,
        metavar="FILE",
        help="keep the checkpoint in FILE (default: DIR.checkpoint, removed when training completes)",
    )
    group.add_argument("--resume", action="store_true", help="resume from the checkpoint, if there is one")


def _add_numeric_argument(
    group: argparse._ArgumentGroup, flag: str, default: float, description: str
) -> None:
    """Add `flag` with the type of `default`. The parsed value is None if the flag is omitted."""
    metavar = "N" if isinstance(default, int) else "F"
    group.add_argument(flag, type=type(default), metavar=metavar, help=f"{description} (default: {default})")


def _train_and_save(args: argparse.Namespace, process_group: ProcessGroup) -> None:
    config = LstmConfig(**_collect_overrides(args, LstmConfig))
    criteria = StoppingCriteria(**_collect_overrides(args, StoppingCriteria))
    training_defaults = CHAR_TRAINING_CONFIG if config.kind == "char" else TrainingConfig()
    training_config = replace(training_defaults, **_collect_overrides(args, TrainingConfig))
    _check_flags_match_kind(args, config)
    checkpoint_path = Path() if process_group.rank else _resolve_checkpoint_path(args)
    checkpoint_path, criteria = process_group.broadcast((checkpoint_path, criteria))

    job = _create_job(args, config, training_config, process_group.world_size)
    trainer = job.trainer
    if process_group.broadcast(checkpoint_path.exists()):
        job.resume_from_checkpoint(checkpoint_path)
        print(f"resuming in epoch {trainer.progress.epoch + 1}, after {trainer.progress.steps:,} steps")
    try:
        _train_with_progress(job, criteria, checkpoint_path)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Repeat the command with --resume to continue.") from None

    perplexity = job.save_model(args.out)
    stop_reason = trainer.get_stop_reason(criteria) or "epochs"
    print(
        f"{_STOP_MESSAGES[stop_reason]}; wrote {args.out} after {trainer.progress.elapsed_s:.0f} s"
        f"{_format_perplexity(perplexity)}"
    )
    if args.checkpoint or stop_reason == "budget":
        resume_flags = f"--resume --checkpoint {checkpoint_path} --out NEW_DIR"
        print(f"to train further, raise the limit and add: {resume_flags}")
    elif not process_group.rank:
        checkpoint_path.unlink(missing_ok=True)


def _create_job(
    args: argparse.Namespace, config: LstmConfig, training_config: TrainingConfig, world_size: int
) -> TrainingJob:
    """Read the corpus, build the tokenizer and the network, and print a description of the job."""
    corpus = train_corpus.load_corpus(args)
    tokenizer_name = args.tokenizer or ("chars" if config.kind == "char" else "words")
    tokenizer, stream = build_tokenizer(tokenizer_name, corpus.train, args.min_count, args.vocabulary_size)
    if args.size_mb is not None:
        config = shrink_config_to_size(config, tokenizer, args.size_mb)
    check_training_memory(config, len(tokenizer), get_available_memory_bytes())
    job = TrainingJob(corpus, tokenizer, stream, config, training_config)

    accelerator = job.trainer.accelerator
    precision = "float32" if accelerator.mixed_precision == "no" else "mixed bfloat16"
    processes = f", {world_size} processes" if world_size > 1 else ""
    print(
        f"{config.kind} LSTM of width {config.width}: {compute_size_bytes(config, tokenizer) / 1e6:,.3f} MB, "
        f"{len(tokenizer):,} tokens, {corpus.train_words:,} words of text, "
        f"on {accelerator.device.type} in {precision}{processes}"
    )
    if not corpus.validation:
        print("no validation text, so no early stopping")
    return job


def _collect_overrides(
    args: argparse.Namespace, config_class: type[LstmConfig | TrainingConfig | StoppingCriteria]
) -> dict[str, Any]:
    """Return the fields of `config_class` that were given on the command line."""
    values = {field.name: getattr(args, field.name) for field in fields(config_class)}
    return {name: value for name, value in values.items() if value is not None}


def _check_flags_match_kind(args: argparse.Namespace, config: LstmConfig) -> None:
    if args.window is not None and not config.is_windowed:
        raise UsageError(f"a {config.kind} LSTM has no window; use --kind window, or omit --window")
    if args.layers is not None and config.is_windowed:
        raise UsageError(f"--kind {config.kind} always has two layers; omit --layers")
    if config.kind == "char" and args.tokenizer not in (None, "chars"):
        raise UsageError(f"--kind char reads characters; use --kind stacked for --tokenizer {args.tokenizer}")


def _resolve_checkpoint_path(args: argparse.Namespace) -> Path:
    """Return the path of the checkpoint, after checking that it may be written."""
    output_directory: Path = args.out.resolve()
    path: Path = args.checkpoint or output_directory.with_name(f"{output_directory.name}.checkpoint")
    if path.resolve().is_relative_to(output_directory):
        raise UsageError(
            "--checkpoint is inside --out, which must stay empty until training ends; name another path"
        )
    if path.exists() and not args.resume:
        raise UsageError(f"the checkpoint {path} exists; add --resume to continue from it, or delete it")
    check_writable(path, ", or name another --checkpoint")
    return path


def _train_with_progress(job: TrainingJob, criteria: StoppingCriteria, checkpoint_path: Path) -> None:
    """Train, printing a duration estimate and one line per epoch. Only a terminal gets a progress bar."""
    console = Console(highlight=False, soft_wrap=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        task_id = progress_bar.add_task("starting", total=1)
        has_printed_estimate = False
        for state in job.run_training(criteria, checkpoint_path):
            step_fraction = state.steps / (criteria.epochs * job.trainer.batches_per_epoch)
            progress_bar.update(
                task_id,
                completed=max(step_fraction, state.elapsed_s / criteria.budget_s),
                description=f"epoch {state.epoch + 1} of {criteria.epochs}",
            )
            if not has_printed_estimate and state.epoch == 0 and state.elapsed_s >= _ESTIMATE_AFTER_S:
                console.print(_format_duration_estimate(job.trainer.estimate_epoch_seconds(), criteria))
                has_printed_estimate = True
            if state.batch == 0:
                perplexity = math.exp(state.validation[-1]) if state.validation else None
                console.print(f"epoch {state.epoch}: {state.elapsed_s:.0f} s{_format_perplexity(perplexity)}")


def _format_perplexity(perplexity: float | None) -> str:
    return "" if perplexity is None else f", validation perplexity {perplexity:.2f}"


def _format_duration_estimate(epoch_s: float, criteria: StoppingCriteria) -> str:
    epoch_text = f"an epoch takes about {epoch_s:.0f} s"
    total_s = criteria.epochs * epoch_s
    if criteria.budget_s < total_s:
        return f"{epoch_text}, so the budget allows {criteria.budget_s / epoch_s:.2g} of them"
    return f"{epoch_text}, so {criteria.epochs} would take {total_s / 60:.1f} min; --budget S sets a limit"
