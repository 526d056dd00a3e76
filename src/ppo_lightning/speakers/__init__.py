"""Models that are asked and not trained: judges, and the two sides of a made-up dialogue."""
