"""The `train` subcommand, and the arguments that `train ngram` and `train lstm` share."""

import argparse
import math

from nextword_bench.cli import train_corpus, train_lstm, train_ngram
from nextword_bench.errors import UsageError
from nextword_bench.system.distributed import defers_to_rank_zero, get_distributed_rank
from nextword_bench.system.paths import expand_user
lazy from nextword_bench.data.corpus import check_fractions
lazy from nextword_bench.models.storage import check_model_destination

_FAMILIES = {
    "ngram": (train_ngram, "count n-grams and smooth them"),
    "lstm": (train_lstm, "train a recurrent network"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="family", required=True, metavar="|".join(_FAMILIES))
    for name, (module, summary) in _FAMILIES.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        _add_shared_arguments(subparser)
        module.add_arguments(subparser)


def main(args: argparse.Namespace) -> int:
    """Validate the shared arguments and call the `main` of the model family, which reads the corpus."""
    for flag, value in (("--min-count", args.min_count), ("--vocabulary-size", args.vocabulary_size)):
        if value is not None and value < 1:
            raise UsageError(f"{flag} is {value}; give 1 or more")
    if args.size_mb is not None and not 0 < args.size_mb < math.inf:
        raise UsageError(f"--size is {args.size_mb:g}; give megabytes above 0, such as 20")
    check_fractions(train_corpus.get_holdout_fraction(args), args.sample)
    if args.family == "ngram" and defers_to_rank_zero():
        return 0
    if not get_distributed_rank().rank:  # in a distributed launch, only rank 0 writes
        check_model_destination(args.out)
    module, _ = _FAMILIES[args.family]
    return int(module.main(args))


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=expand_user, required=True, metavar="DIR", help="a new directory for the model"
    )
    parser.add_argument(
        "--size",
        dest="size_mb",
        type=float,
        metavar="MB",
        help="the maximum size of the loaded model: n-grams are pruned, or the LSTM's width is reduced",
    )
    train_corpus.add_arguments(parser)
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="words (default), whitespace, chars, or a Hugging Face id"
    )
    parser.add_argument(
        "--min-count",
        type=int,
        metavar="N",
        help="map rarer tokens to the unknown token (default: 2 with over 10,000 distinct `words`, else 1)",
    )
    parser.add_argument(
        "--vocabulary-size", type=int, metavar="N", help="keep only the N most frequent tokens"
    )
