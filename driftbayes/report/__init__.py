"""Reports: single HTML pages that need no network, no script and no other file."""

from .gp import write_gp_report
from .streams import write_stream_report

__all__ = ["write_gp_report", "write_stream_report"]
