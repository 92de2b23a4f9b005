"""`pn.save` and `pn.load`. docs/files.md describes the format."""
