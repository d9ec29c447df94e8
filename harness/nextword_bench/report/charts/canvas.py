"""Export of a matplotlib figure as an SVG that follows the page's theme, and as a standalone PNG."""

import io
import logging
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from xml.etree import ElementTree

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.style import context as style_context
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from nextword_bench.report.charts import fonts
from nextword_bench.report.result_group import ResultGroup

BACKGROUND_COLOR = "#ffffff"
TEXT_COLOR = "#1f2328"
MUTED_COLOR = "#59636e"
GRID_COLOR = "#dde2e7"
INTERVAL_CAPTION = "Whiskers are 95% intervals."

_WIDTH_INCHES = 4.8  # narrow, so that the text is legible on a phone
_DPI = 160
_PNG_COMPRESSION_LEVEL = 3  # half the time of the default, for a few percent more bytes
_CSS_VARIABLES = {  # defined in style.css
    BACKGROUND_COLOR: "--paper",
    TEXT_COLOR: "--ink",
    MUTED_COLOR: "--faint",
    GRID_COLOR: "--rule",
}
_THEME_COLOR = re.compile("|".join(_CSS_VARIABLES))
_STYLE = {
    **dict.fromkeys(("axes.grid", "axes.axisbelow"), True),
    **dict.fromkeys(("xtick.bottom", "ytick.left"), False),
    "lines.solid_capstyle": "round",
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), MUTED_COLOR),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), GRID_COLOR),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
    **dict.fromkeys(("figure.facecolor", "axes.facecolor"), "none"),
    "text.color": TEXT_COLOR,
    "font.size": 10,
    "font.family": fonts.DEFAULT_FAMILY,
    "svg.fonttype": "none",
    "text.hinting": "no_hinting",  # hinting takes a third of the time, and is invisible at `_DPI`
}
_CHARACTERS_TO_ESCAPE: ContextVar[frozenset[str]] = ContextVar("characters_to_escape", default=frozenset())
# A space between a number and its unit, at which a line must not break.
_UNIT_SPACE = re.compile(r"(?<=\d) (?=(?:ms|MB)\b)|(?<=\bbatch) (?=\d)")


@dataclass(frozen=True)
class Chart:
    name: str
    title: str  # states the finding
    caption: str  # explains how to read the chart
    scope: str  # describes the cases that it shows
    svg: str
    png: bytes
    height_inches: float

    @property
    def file_name(self) -> str:
        return f"{self.name}.png"


def render_chart(
    name: str,
    title: str,
    caption: str,
    scope: str,
    draw: Callable[[Figure], None],
    height_inches: float = 3.0,
) -> Chart:
    """Call `draw` on a new figure and export it. It is called again if the PNG needs fallback fonts."""

    def create_figure() -> Figure:
        figure = Figure(figsize=(_WIDTH_INCHES, height_inches), dpi=_DPI, layout="constrained")
        FigureCanvasAgg(figure)
        draw(figure)
        freeze_layout(figure)
        return figure

    with style_context(["default", _STYLE, {"svg.hashsalt": name}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = create_figure()
        svg = _export_svg(figure, title)
        missing_glyphs = fonts.find_missing_glyphs(svg + caption + scope)
        if missing_glyphs:
            with _use_fallback_fonts(missing_glyphs):
                png = _export_png(create_figure(), title, caption, scope)
        else:
            png = _export_png(figure, title, caption, scope)
    return Chart(name, title, caption, scope, svg, png, height_inches)


def describe_scope(plotted: ResultGroup, eligible: ResultGroup) -> str:
    """Return the line under a chart: the number of plotted cases if some are omitted, and their settings."""
    scope = f"{plotted.describe_common_settings()}."
    if len(plotted.results) < len(eligible.results):
        return f"{len(plotted.results)} of {len(eligible.results)} cases: {scope}"
    return scope


def freeze_layout(figure: Figure) -> None:
    """Run the layout engine once and remove it, so that labels can be positioned in pixels."""
    engine = figure.get_layout_engine()
    if engine:
        engine.execute(figure)
        figure.set_layout_engine(None)


def truncate_label(text: str, max_length: int) -> str:
    """Return `text` as one printable line. The middle is cut, because names differ at their ends."""
    line = "".join(character if character.isprintable() else " " for character in text)
    line = line.translate(
        {ord(character): ascii(character)[1:-1] for character in _CHARACTERS_TO_ESCAPE.get()}
    )
    if len(line) <= max_length:
        return line
    head_length = max_length // 3
    tail_length = max_length - head_length - 1
    return f"{line[:head_length]}…{line[-tail_length:]}"


@contextmanager
def _use_fallback_fonts(characters: frozenset[str]) -> Iterator[None]:
    """Draw `characters` with system fonts, and escape those without a glyph, which would look identical."""
    families, uncovered_characters = fonts.find_fallback_fonts(characters)
    logger = logging.getLogger("matplotlib.font_manager")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)  # it would warn about each font without a bold weight
    try:
        with (
            _CHARACTERS_TO_ESCAPE.set(uncovered_characters),
            style_context({"font.family": [fonts.DEFAULT_FAMILY, *families]}),
        ):
            yield
    finally:
        logger.setLevel(previous_level)


def _export_svg(figure: Figure, title: str) -> str:
    """Return `figure` as SVG for inlining: no namespaces or metadata, and theme colors as CSS variables."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg")
    root = ElementTree.fromstring(buffer.getvalue())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element[:] = [child for child in element if not child.tag.endswith(("}metadata", "}style"))]
        element.attrib = {key.rpartition("}")[2]: value for key, value in element.attrib.items()}
        if element.tag == "g":  # group ids would collide between the charts of a page
            element.attrib.pop("id", None)
        style = element.get("style")
        if style:
            element.set("style", _THEME_COLOR.sub(lambda match: f"var({_CSS_VARIABLES[match[0]]})", style))
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": title}
    return ElementTree.tostring(root, encoding="unicode")


def _export_png(figure: Figure, title: str, caption: str, scope: str) -> bytes:
    """Return `figure` as PNG, with `title` and `caption` above it and `scope` below it."""

    def add_paragraph(text: str, y_inches: float, alignment: str, size: float, **style: str) -> float:
        """Add `text` and return its height in inches, including a margin."""
        artist = figure.text(0.008, y_inches / figure.get_figheight(), "", va=alignment, size=size)
        artist.set(**style)
        _set_wrapped_text(artist, truncate_label(text, 600))
        return float(artist.get_window_extent().height) / _DPI + 0.08

    top = figure.get_figheight() + 0.04
    top += add_paragraph(caption, top, "bottom", 8.5, color=MUTED_COLOR)
    top += add_paragraph(title, top, "bottom", 10.5, weight="bold")
    bottom = -add_paragraph(scope, -0.04, "top", 8, color=MUTED_COLOR)
    for legend in figure.legends:  # otherwise it would move to the corner of the enlarged bounding box
        legend.set_bbox_to_anchor((0, 0, 1, 1), figure.transFigure)
    bounding_box = Bbox([[-0.15, bottom - 0.1], [_WIDTH_INCHES + 0.15, top + 0.1]])
    buffer = io.BytesIO()
    figure.savefig(
        buffer,
        format="png",
        bbox_inches=bounding_box,
        facecolor=BACKGROUND_COLOR,
        pil_kwargs={"compress_level": _PNG_COMPRESSION_LEVEL},
    )
    return buffer.getvalue()


def _set_wrapped_text(artist: Text, text: str) -> None:
    """Wrap `text` by its rendered width, since scripts differ in width and some have no spaces."""
    text = _UNIT_SPACE.sub("\N{NO-BREAK SPACE}", text)
    line_length = round(_WIDTH_INCHES * 140 / float(artist.get_fontsize()))
    while True:
        artist.set_text(textwrap.fill(text, line_length, break_on_hyphens=False))
        relative_width = artist.get_window_extent().width / (_WIDTH_INCHES * _DPI)
        if relative_width <= 1:
            return
        line_length = int(line_length / relative_width)
