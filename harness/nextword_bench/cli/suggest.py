"""The `suggest` subcommand, which prints the most likely next words."""

import argparse

from nextword_bench.cli.arguments import add_model_arguments
from nextword_bench.decoders.specs import DEFAULT_DECODER, SUGGESTION_DECODERS
from nextword_bench.system.percent import convert_to_percent
lazy from nextword_bench.predictor import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "text",
        metavar="TEXT",
        help="end it with a space for the next word, or inside a word to complete that",
    )
    parser.add_argument("-k", type=int, default=3, help="the number of words (default: 3)")
    add_model_arguments(parser)
    decoders = ", ".join(SUGGESTION_DECODERS)
    parser.add_argument("--decoder", default=DEFAULT_DECODER, help=f"{decoders} (default: {DEFAULT_DECODER})")


def main(args: argparse.Namespace) -> int:
    predictor = load(args.model, args.decoder, args.device, args.dtype, tokenizer=args.tokenizer)
    suggestions = predictor.suggest(args.text, args.k)
    column_width = max((len(suggestion.word) for suggestion in suggestions), default=0)
    for word, probability in suggestions:
        print(f"{word:<{column_width}}  {convert_to_percent(probability):.3g}%")
    if not suggestions:
        print("No word in the vocabulary has the last word as a prefix. For the next word, end with a space.")
    return 0
