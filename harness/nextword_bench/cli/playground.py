"""The `playground` subcommand, which serves a local page on which models suggest words."""

import argparse
from importlib.util import find_spec

from nextword_bench.cli.arguments import TOKENIZER_HELP
from nextword_bench.config.devices import check_device_and_dtype
from nextword_bench.errors import UsageError, format_install_hint
from nextword_bench.models.names import check_model_name, is_custom_model
lazy from nextword_bench.playground.server import serve_playground

_DEFAULT_MODELS = ["ngram3", "lstm", "gpt2"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        nargs="+",
        action="extend",
        metavar="MODEL",
        help=f"Hugging Face ids, built-in models, directories or FILE.py:NAME "
        f"(default: {' '.join(_DEFAULT_MODELS)})",
    )
    parser.add_argument("--tokenizer", metavar="ID", help=TOKENIZER_HELP)
    parser.add_argument(
        "--device",
        default="cpu",
        help="the device of Hugging Face and custom models: cpu, cuda, mps, ... (default: cpu)",
    )
    parser.add_argument("--port", type=int, default=0, help="the port on 127.0.0.1 (default: any free port)")


def main(args: argparse.Namespace) -> int:
    if not (find_spec("starlette") and find_spec("uvicorn")):
        hint = format_install_hint("starlette", "uvicorn")
        raise UsageError(f"the playground needs starlette and uvicorn; {hint}")
    check_device_and_dtype(args.device, "float32")
    models = list(dict.fromkeys(args.model or _DEFAULT_MODELS))
    for name in list(filter(is_custom_model, models)) or models:
        check_model_name(name, args.tokenizer)
    serve_playground(models, args.device, args.port, args.tokenizer)
    return 0
