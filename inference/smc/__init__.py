"""Sequential Monte Carlo. Names load on first use.

``loop``        the one filter loop, and what a state must provide to go through it
``sampler``     what the samplers share; ``routes`` and its ``pilot`` choose among them
``cloud``       the plain particle filter, with its ``guide``, ``liu_west`` kernel and ``smoothing``
``nested``      exact parameters: a ``population`` of inner filters, and its ``moves``
``inner_particles``, ``inner_sites``  the same for filters that only estimate, and their ``effort``
``path_sampler``  the general route, on the gradients of whole paths
``fitting``     a whole record at once, by ``tempering`` or by chains, and the ``checks`` that use that
``handover``    from a fit or one sampler to another, and ``identity``, which tells whose a state is
``runs``        a pass through the model's own data, and ``predictive`` draws
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
