"""What a filter is held to: NUTS or particle MCMC on the same model, and calibration on its own draws."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
