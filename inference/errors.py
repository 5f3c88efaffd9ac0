"""What can go wrong between a model, its data and a particle filter."""


class UnfilterableModelError(ValueError):
    """The model cannot be computed one time step at a time. The message names the variable and the reason."""


class ImpossibleObservationError(ValueError):
    """No particle gives the observation a positive density. The filter is left as it was."""


class CollapseWarning(UserWarning):
    """Nearly all the weight fell on a few particles, so the filter's uncertainty is not to be trusted."""
