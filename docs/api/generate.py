"""Write the API reference from the docstrings: ``python docs/api/generate.py``."""

import importlib
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent
PACKAGES = (
    "driftbayes",
    "driftbayes.models",
    "driftbayes.models.kernels",
    "driftbayes.simulate",
    "driftbayes.plots",
)
LISTS = ("Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns")
NOTICE = "<!-- Written by generate.py from the docstrings. Edit those, and run it again. -->"


class Entry(NamedTuple):
    """A public name. ``members`` are a class's methods and properties."""

    name: str
    thing: Any
    members: tuple["Entry", ...] = ()

    @property
    def is_property(self):
        return isinstance(self.thing, property | cached_property)

    @property
    def is_constant(self):
        return not (self.is_property or inspect.isclass(self.thing) or inspect.isroutine(self.thing))

    @property
    def is_borrowed(self):
        """Whether it is another library's class under a name of ours, and so documented there."""
        return inspect.isclass(self.thing) and not self.thing.__module__.startswith("driftbayes.")

    @property
    def doc(self):
        if self.is_borrowed:
            return f"Another name for ``{self.thing.__module__}.{self.thing.__name__}``."
        return inspect.cleandoc(self.thing.__doc__ or "")

    @property
    def parameters(self):
        is_exception = inspect.isclass(self.thing) and issubclass(self.thing, BaseException)
        if self.is_property or self.is_borrowed or is_exception:
            return []
        return [one for one in inspect.signature(self.thing).parameters.values() if one.name != "self"]


def entries(package):
    """Return the package's public names, without its subpackages."""
    module = importlib.import_module(package)
    things = {name: getattr(module, name) for name in sorted(module.__all__)}
    return [
        Entry(f"{package}.{name}", thing, _members(f"{package}.{name}", thing))
        for name, thing in things.items()
        if not inspect.ismodule(thing)
    ]


def _members(name, cls):
    """Return the methods and properties that the library defines, as opposed to scikit-learn or PyMC."""
    ours = [base for base in getattr(cls, "__mro__", ()) if base.__module__.startswith("driftbayes.")]
    keys = {key for base in ours for key in vars(base) if not re.match(r"_|set_\w+_request", key)}
    members = (Entry(f"{name}.{key}", getattr(cls, key)) for key in sorted(keys))
    return tuple(member for member in members if not member.is_constant)


def sections(doc):
    """Split a NumPy-style docstring by its headings. The text before the first is under ``""``."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", doc + "\n", flags=re.MULTILINE)
    return {title: text.strip("\n") for title, text in zip(["", *parts[1::2]], parts[::2], strict=True)}


def items(text):
    """Return the heading and the description of each item in a section that is a list."""
    found = re.findall(r"^(\S.*)\n((?:(?: .*)?\n)*)", text + "\n", flags=re.MULTILINE)
    return [(heading, " ".join(description.split())) for heading, description in found]


def _prose(text):
    text = re.sub(r":\w+:`~?([^`]+)`", r"`\1`", text)
    return re.sub(r"::$", ":", text.replace("``", "`"), flags=re.MULTILINE)


def _signature(entry):
    bare = [one.replace(annotation=one.empty) for one in entry.parameters]
    call = f"{entry.name.rpartition('.')[2]}{inspect.Signature(bare)}"
    return textwrap.fill(re.sub(r" at 0x\w+", "", call), 100, subsequent_indent="    ")


def _render(entry, level):
    blocks = [f"{'#' * level} {entry.name.rpartition('.')[2] if level > 1 else entry.name}"]
    if entry.is_constant:
        return [*blocks, f"`{entry.thing!r}`"]
    if entry.parameters or inspect.isroutine(entry.thing):
        blocks.append(f"```text\n{_signature(entry)}\n```")
    for title, text in sections(entry.doc).items():
        if title:
            blocks.append(f"**{title}**")
        if title in LISTS:
            lines = []
            for heading, description in items(text):
                name, _, kind = heading.partition(" : ")
                lines.append(f"- `{name}`" + (kind and f" ({kind})") + (description and f": {description}"))
            blocks.append(_prose("\n".join(lines)))
        else:
            blocks.append(f"```pycon\n{text}\n```" if title == "Examples" else _prose(text))
    return blocks + [block for member in entry.members for block in _render(member, level + 1)]


def pages():
    """Return the text of each page, by its file's name. A class with many members has a page of its own."""
    found, index = {}, ["# API reference"]
    for package in PACKAGES:
        shared, rows = [f"# {package}"], ["| Name | Summary |", "|---|---|"]
        for entry in entries(package):
            short = entry.name.rpartition(".")[2]
            if package == "driftbayes" and len(entry.members) > 5:
                found[link := f"{short}.md"] = _render(entry, 1)
            else:
                link = f"{package}.md#{short.lower()}"
                shared += _render(entry, 2)
            summary = "A constant." if entry.is_constant else _prose(entry.doc.partition("\n")[0])
            rows.append(f"| [`{short}`]({link}) | {summary.replace('|', r'\|')} |")
        found[f"{package}.md"] = shared
        index += [f"## {package}", "\n".join(rows)]
    found["README.md"] = index
    return {name: "\n\n".join(filter(None, [NOTICE, *blocks])) + "\n" for name, blocks in found.items()}


if __name__ == "__main__":
    current = pages()
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for file, page in current.items():
        (FOLDER / file).write_text(page, encoding="utf-8")
