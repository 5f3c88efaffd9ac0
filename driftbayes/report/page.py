"""The parts that a report is made of. The template escapes every piece of text in them."""

import base64
import io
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

_DOTS_PER_INCH = 140


@dataclass(frozen=True)
class Picture:
    """A PNG image in base 64, its width on the page in pixels, and what it shows."""

    data: str
    width: int
    description: str

    @classmethod
    def of(cls, draw: Callable[[], Any], description: str) -> "Picture":
        """Render the figure or axes that ``draw`` returns, and close it."""
        image = io.BytesIO()
        with plt.ioff(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables still spell the name
            figure = draw().figure
            try:
                figure.savefig(image, format="png", dpi=_DOTS_PER_INCH)
            finally:
                plt.close(figure)
        return cls(
            base64.b64encode(image.getvalue()).decode(), round(96 * figure.get_figwidth()), description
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
