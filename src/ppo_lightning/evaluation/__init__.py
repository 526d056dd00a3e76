"""Measuring a model, alone or beside another."""
