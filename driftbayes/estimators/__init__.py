"""Classifiers with the scikit-learn interface."""
