"""The arguments and the output of `train ngram`."""

import argparse
from pathlib import Path

from nextword_bench.cli import train_corpus
from nextword_bench.errors import UsageError
from nextword_bench.models.names import ARPA_SUFFIXES
from nextword_bench.models.ngram.config import MAX_ORDER, SMOOTHING_METHODS, NgramConfig
from nextword_bench.system.filesystem import check_writable
from nextword_bench.system.paths import expand_user
lazy from nextword_bench.data.corpus import Corpus
lazy from nextword_bench.models.ngram.arpa import write_arpa
lazy from nextword_bench.models.ngram.memory_estimate import check_training_memory
lazy from nextword_bench.models.ngram.smoothing import FALLBACK_DISCOUNTS
lazy from nextword_bench.models.ngram.training import TrainingResult, train_ngram_model
lazy from nextword_bench.system.resources import get_available_memory_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--order",
        type=int,
        default=NgramConfig.order,
        metavar="N",
        help=f"the length of the longest n-gram, 1 to {MAX_ORDER} (default: {NgramConfig.order})",
    )
    group.add_argument(
        "--smoothing",
        choices=SMOOTHING_METHODS,
        default=NgramConfig.smoothing,
        help="kneser-ney (default): interpolated and modified, as in KenLM; counts: unsmoothed, with backoff",
    )
    group.add_argument(
        "--prune",
        type=int,
        nargs="+",
        default=NgramConfig.prune,
        metavar="N",
        help="prune n-grams with a count of N or less; one N per order, as in `0 1 1`, and the last repeats",
    )
    group.add_argument(
        "--keep-best", type=int, metavar="K", help="keep only the K most likely words per context"
    )
    group.add_argument(
        "--arpa",
        type=expand_user,
        metavar="FILE",
        help=f"also write an ARPA file ({', '.join(ARPA_SUFFIXES)})",
    )


def main(args: argparse.Namespace) -> int:
    config = NgramConfig(
        order=args.order,
        smoothing=args.smoothing,
        prune=tuple(args.prune),
        keep_best=args.keep_best,
        size_mb=args.size_mb,
        tokenizer=args.tokenizer or NgramConfig.tokenizer,
        min_count=args.min_count,
        vocabulary_size=args.vocabulary_size,
    )
    if args.arpa:
        _check_arpa_destination(args.arpa, args.out)

    holdout = train_corpus.get_holdout_fraction(args)
    check_training_memory(
        args.corpus, args.encoding, holdout, args.sample, config, get_available_memory_bytes()
    )
    try:
        corpus = train_corpus.load_corpus(args)
        result = train_ngram_model(corpus.train, config)
        result.save_model(args.out, corpus)
    except MemoryError:  # under a limit that available memory does not reflect, such as `ulimit -v`
        raise UsageError("training ran out of memory; lower --sample or --order") from None
    _print_summary(result, corpus, args.out)
    if args.arpa:
        write_arpa(args.arpa, result.trie, result.tokenizer)
        print(f"wrote {args.arpa}")
    return 0


def _check_arpa_destination(arpa_path: Path, output_directory: Path) -> None:
    if not arpa_path.name.lower().endswith(ARPA_SUFFIXES):
        raise UsageError(f"--arpa is {arpa_path}; end its name in one of {', '.join(ARPA_SUFFIXES)}")
    output_directory = output_directory.resolve()
    if arpa_path.exists() or arpa_path.resolve() == output_directory:
        raise UsageError(f"{arpa_path} is already in use; delete it or name another --arpa")
    is_parent_created = output_directory.is_relative_to(arpa_path.resolve().parent)  # by saving the model
    if not arpa_path.parent.is_dir() and not is_parent_created:
        raise UsageError(f"the directory {arpa_path.parent} does not exist; create it or name another --arpa")
    check_writable(arpa_path, ", or name another --arpa")


def _print_summary(result: TrainingResult, corpus: Corpus, output_directory: Path) -> None:
    print(
        f"order {result.trie.order}: {sum(result.trie.ngram_counts):,} n-grams, "
        f"{len(result.tokenizer):,} tokens, {corpus.train_words:,} words of text"
    )
    if result.fallback_orders:
        print(
            "the text is too small or too regular to estimate the discounts of order "
            f"{', '.join(map(str, result.fallback_orders))}; using {FALLBACK_DISCOUNTS}"
        )
    size_mb = (result.trie.size_bytes + result.tokenizer.size_bytes) / 1e6
    print(
        f"wrote {output_directory} in {result.train_s:.1f} s: {size_mb:,.3f} MB; "
        f"test passages: {len(corpus.test):,}"
    )
