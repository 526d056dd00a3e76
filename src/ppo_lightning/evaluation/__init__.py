"""Comparing a trained model with the one that it started from."""
