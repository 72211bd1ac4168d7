"""Searches for the fastest recipe by running candidates."""

from lambdapack.tuning.search import Trial, Tuning, tune

__all__ = ["Trial", "Tuning", "tune"]
