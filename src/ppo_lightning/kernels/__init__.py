"""What replaces torch's or transformers' own code for speed. Each is checked at load, and can be turned off."""
