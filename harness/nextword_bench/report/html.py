"""Rendering of Jinja templates, with every value HTML-escaped."""

import base64
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from nextword_bench.report.reproduction import make_repeatable


def render_template(package: str, template_name: str, /, **variables: Any) -> bytes:
    """Render a template from the directory of `package`, or from this package's `templates`.

    The template may extend `base.html` and import `parts.html`.
    """
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package, "."), PackageLoader(__package__, "templates")]),
        autoescape=True,
        optimized=False,  # a template is rendered once, and constant folding costs more than it saves
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["repeatable"] = make_repeatable
    return environment.get_template(template_name).render(variables).encode(errors="backslashreplace")
