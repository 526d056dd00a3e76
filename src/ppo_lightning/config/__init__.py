"""The typed schema of every setting. Imports neither torch nor Hydra."""
