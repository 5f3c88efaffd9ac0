"""All that the pickles of version 0.1.0 need. They hold its in-memory classes, under the names of their day.

- ``names``: finds those classes again, as plain records, however the code has been rearranged since.
- ``trees``: turns the records into trees of format 1, which each kind's migrations then bring up to date.
- ``filters``: does the same for a ``ParticleFilter``, whose pickle held its derived steps.

They describe a past version, so the first two do not change when the library does.
"""
