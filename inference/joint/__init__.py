"""A whole model at once, with no steps.

``density``   its joint log density and gradient, as NUTS would see them
``outcomes``  its deterministics and log likelihoods at given draws
``table``     its data, and how they differ from another day's
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
