"""Measure what compression costs a model."""
