"""The likelihood of the static parameters, by filters of the state. Names load on first use.

``inner``          each parameter value's filter of a ``record`` of steps
``parts``          its independent parts, which ``compiled_filters`` runs, or which are ``interpreted``
``beliefs``        what a part holds: ``kalman``, ``forward``, ``laplace`` with ``sites``, or ``newton``
``approximation``  a long record's likelihood from a few paths, in place of particles
``gradients``      a record's posterior as a density with a gradient
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
