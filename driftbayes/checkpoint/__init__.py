"""Saving, loading and pickling, through one explicit schema for each kind of object.

- ``archive``: a tree of plain values as a file that executes no code.
- ``fields``: the terms in which a schema is declared.
- ``saving``: ``save``, ``load`` and pickling, and what a kind's file must provide.
- ``drift``, ``drift_gp``, ``gp``, ``kalman_particle``, ``particle_filter``: each kind's schema and
  migrations. ``estimator``, ``stream`` and ``kernel`` hold the parts that several share.
- ``release``: all that the pickles of version 0.1.0 need, since they name the classes of their day.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
