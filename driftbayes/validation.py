"""The public names of :mod:`driftbayes.filtering.validation`, where version 0.1.0 had them."""

from driftbayes import (
    CalibrationReport,
    ReferenceWarning,
    ValidationReport,
    calibrate_filter,
    sample_reference,
    validate_filter,
)

__all__ = [
    "CalibrationReport",
    "ReferenceWarning",
    "ValidationReport",
    "calibrate_filter",
    "sample_reference",
    "validate_filter",
]
