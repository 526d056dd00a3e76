"""Text in, floats out."""
