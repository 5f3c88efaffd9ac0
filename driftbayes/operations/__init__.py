"""Running a classifier over files, day after day.

``steps`` cuts rows into time steps. A ``feeder`` feeds them to one classifier, and knows by its ``ledger``
which it has had before. Answers wait in a ``journal``, which the ``state`` file keeps in step with the
classifiers. ``run`` joins these for ``driftbayes classify``, and ``evaluation`` scores a labelled stream.
"""
