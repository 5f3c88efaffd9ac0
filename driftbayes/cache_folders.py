"""Somewhere for Numba, PyTensor and Matplotlib to keep their caches when the home folder is read-only.

They read these settings once, on import, so this runs on every ``import driftbayes``.
"""

import os
import stat
import tempfile
from pathlib import Path


def redirect_unwritable_caches() -> None:
    """Point each cache that the user has not placed, and that cannot be written, to a temporary folder."""
    if os.name != "posix":
        return
    home, environment = Path(os.path.expanduser("~")), os.environ
    cache = Path(environment.get("XDG_CACHE_HOME") or home / ".cache")
    config = Path(environment.get("XDG_CONFIG_HOME") or home / ".config")
    flags = environment.get("PYTENSOR_FLAGS", "")
    numba = "NUMBA_CACHE_DIR" not in environment and not (
        _writable(Path(__file__).parent / "__pycache__") or _writable(cache / "numba")
    )
    matplotlib = "MPLCONFIGDIR" not in environment and not (
        _writable(cache / "matplotlib") and _writable(config / "matplotlib")
    )
    pytensor = not _writable(home / ".pytensor") and "compiledir" not in flags + _pytensor_settings(home)
    if not (numba or matplotlib or pytensor) or (folder := _private_folder()) is None:
        return
    if numba:
        environment["NUMBA_CACHE_DIR"] = str(folder / "numba")
    if matplotlib:
        environment["MPLCONFIGDIR"] = str(folder / "matplotlib")
    if pytensor:
        environment["PYTENSOR_FLAGS"] = f"{flags},base_compiledir={folder / 'pytensor'}".lstrip(",")


def _writable(folder: Path) -> bool:
    """Whether ``folder`` can be written to, or else made."""
    nearest = next((one for one in (folder, *folder.parents) if os.path.exists(one)), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _pytensor_settings(home: Path) -> str:
    try:
        return Path(os.environ.get("PYTENSORRC") or home / ".pytensorrc").read_text(errors="replace")
    except OSError:
        return ""


def _private_folder() -> Path | None:
    """Return this user's temporary cache. Caches hold code, so one that others could write is not used."""
    try:
        folder = Path(tempfile.gettempdir()) / f"driftbayes-cache-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022:
            return folder
        return Path(tempfile.mkdtemp(prefix="driftbayes-cache-"))
    except OSError:
        return None
