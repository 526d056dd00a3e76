"""Loading and calling the user's own Python code, so that it cannot take the run with it."""
