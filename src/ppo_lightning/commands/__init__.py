"""One entry point a file. The only code that knows Hydra."""
