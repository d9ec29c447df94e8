"""The terminal output of `generate --explain`. Tokens are shown with `repr`, which escapes control codes."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import pandas as pd

from nextword_bench.system.percent import format_percent

_BAR_WIDTH = 20
_PARTIAL_BLOCKS = " ▏▎▍▌▋▊▉"  # by width in eighths of a cell
_MAX_TEXT_LENGTH = 48  # only the end of a longer text is shown
_REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def format_explanation(prompt: str, table: pd.DataFrame) -> Iterator[str]:
    """Yield the lines for `table`, which has a row for each candidate token or for each beam."""
    return _format_beam_steps(table) if "finished" in table else _format_token_steps(prompt, table)


def _format_token_steps(prompt: str, table: pd.DataFrame) -> Iterator[str]:
    yield "> marks the token chosen. chance: after penalties, temperature and filters. model: before them."
    for sequence, steps in table.groupby("sequence"):
        prefix = f"sequence {sequence}, step" if len(table.attrs["texts"]) > 1 else "step"
        text = prompt
        for step, candidates in steps.groupby("step"):
            rows = candidates.to_dict("records")
            survivor_count = rows[0]["survivors"]
            noun = "candidate" if survivor_count == 1 else "candidates"
            yield f"\n{prefix} {step}, after {_format_text_end(text)}: {survivor_count:,} {noun}"
            yield f"  {'rank':>6}  {'chance':>7}  {'':{_BAR_WIDTH}}  {'model':>7}  token"
            for row in rows:
                yield _format_candidate(row)
                if row["chosen"]:
                    text = text.removesuffix(_REPLACEMENT_CHARACTER) + row["token"]
            omitted_count = survivor_count - sum(row["rank"] <= survivor_count for row in rows)
            if omitted_count:
                omitted_probability = max(0, 1 - candidates.probability.sum())
                yield f"  {'':6}  {_format_probability(omitted_probability)}  in {omitted_count:,} more"


def _format_candidate(row: Mapping[Hashable, Any]) -> str:
    line = (
        f"{_format_marker(row['chosen'])} {row['rank']:6,}  {_format_probability(row['probability'])}  "
        f"{_format_bar(row['probability'])}  {_format_probability(row['model_probability'])}  "
        f"{row['token']!r}"
    )
    if not row["token"] or _REPLACEMENT_CHARACTER in row["token"]:  # the text does not identify the token
        line += f" (token {row['token_id']})"
    if row["rank"] > row["survivors"]:
        line += "  ruled out, but the decoder chose it"
    return line


def _format_beam_steps(table: pd.DataFrame) -> Iterator[str]:
    yield "> marks the way to the result. total: the sum of log-probabilities, which ranks live beams."
    yield "score: total / tokens^length_penalty, which ranks finished ones."
    for step, beams in table.groupby("step"):
        yield f"\nstep {step}"
        yield f"  {'total':>9}  {'score':>8}  {'':8}  beam"
        for row in beams.to_dict("records"):
            state = "finished" if row["finished"] else "live"
            scores = f"{row['total']:9.4f}  {row['score']:8.4f}"
            yield f"{_format_marker(row['chosen'])} {scores}  {state:8}  {_format_text_end(row['text'])}"


def _format_marker(is_chosen: bool) -> str:
    return ">" if is_chosen else " "


def _format_probability(probability: float) -> str:
    return f"{format_percent(probability, 2):>6}%"


def _format_bar(probability: float) -> str:
    cell_count, eighths = divmod(round(probability * _BAR_WIDTH * 8), 8)
    return ("█" * cell_count + _PARTIAL_BLOCKS[eighths]).rstrip().ljust(_BAR_WIDTH)


def _format_text_end(text: str) -> str:
    return f"...{text[-_MAX_TEXT_LENGTH:]!r}" if len(text) > _MAX_TEXT_LENGTH else repr(text)
