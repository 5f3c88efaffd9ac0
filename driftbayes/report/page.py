"""The parts that a report is made of. The template escapes every piece of text in them."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import pandas as pd

import driftbayes
from driftbayes.files import replacing

_AS_TEXT: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "driftbayes",
}  # the salt makes equal reports equal files
_NOT_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


@dataclass(frozen=True)
class Picture:
    """An SVG image in base 64, its width on the page in pixels, and what it shows.

    Its text is left for the browser to draw, which has fonts for scripts that Matplotlib's lack.
    """

    data: str
    width: int
    description: str

    @classmethod
    def of(cls, draw: Callable[[], Any], description: str) -> "Picture":
        """Render the figure or axes that ``draw`` returns, and close it."""
        image = io.BytesIO()
        with plt.ioff(), plt.rc_context(_AS_TEXT), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # only its width is needed here
            figure = draw().figure
            try:
                figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
            finally:
                plt.close(figure)
        return cls(
            base64.b64encode(_NOT_XML.sub(b" ", image.getvalue())).decode(),
            round(96 * figure.get_figwidth()),
            description,
        )


@dataclass(frozen=True)
class Section:
    """A heading, a few words on how to read what follows, and any of a picture, a table and subsections."""

    title: str
    text: str = ""
    picture: Picture | None = None
    table: pd.DataFrame | None = None
    alarming: bool = False
    parts: Sequence["Section"] = field(default_factory=tuple)


def write_page(path: Path, title: str, facts: Mapping[str, str], sections: Sequence[Section]) -> None:
    """Write the page, whole or not at all."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        title=title, facts=facts, sections=sections, version=driftbayes.__version__
    )
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))
