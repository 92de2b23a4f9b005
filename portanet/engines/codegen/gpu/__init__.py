"""The loops of a GPU, in any dialect."""
