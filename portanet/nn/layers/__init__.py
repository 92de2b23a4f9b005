"""The layers. Each keeps its parameters and settings, and leaves the arithmetic to `functional`."""
