"""Every release reads the files of all earlier ones, and refuses those of later ones."""

from portanet.errors import FileFormatError


def require_readable(version: int, newest: int, subject: str) -> None:
    """`subject` starts the message, which goes on with "version 2"."""
    if version > newest:
        raise FileFormatError(f"{subject} version {version}, and this portanet reads up to {newest}; upgrade portanet")
