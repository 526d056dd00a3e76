"""The tools and environments of the recipes. They are ordinary user's code, and import nothing of the project."""
