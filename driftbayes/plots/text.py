"""Users' text in figures."""


def literal(text: object) -> str:
    """Return ``text`` as Matplotlib should show it: ``$x$`` is not mathematics, ``_a`` stays in a legend."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
