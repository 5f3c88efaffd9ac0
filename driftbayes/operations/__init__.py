"""Running a classifier over files, day after day.

``steps`` cuts rows into time steps, and a ``feeder`` gives them to one classifier. It knows the steps that it
has had by its ``ledger``, and single rows by what it has ``seen``, among which ``repeats`` searches for more
than ``chance`` explains; ``copies`` are repeats within one file. Answers wait in a ``journal``, and go to the
output that their ``marks`` identify. The ``state`` file keeps a ``record`` of all this, and ``undo`` takes a
run back. ``run`` joins these for ``driftbayes classify``, and ``evaluation`` scores a labelled stream.
"""
