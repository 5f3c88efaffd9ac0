"""The public names of the filter's validation, where version 0.1.0 had them."""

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
