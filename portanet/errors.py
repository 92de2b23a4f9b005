"""Every error derives from `PortanetError` and from the built-in that a caller would catch."""

__all__ = [
    "AnomalyError",
    "ArgumentError",
    "DTypeError",
    "DownloadError",
    "EngineError",
    "ExportError",
    "FileAccessError",
    "FileFormatError",
    "GradientError",
    "IndexingError",
    "LinAlgError",
    "MissingFileError",
    "OutOfMemoryError",
    "PortanetError",
    "PortanetWarning",
    "ShapeError",
    "TraceError",
    "TransformError",
]


class PortanetError(Exception):
    """The base of all of portanet's errors. A message names the op, the bad value and the remedy."""


class ArgumentError(PortanetError, ValueError):
    """An argument or a setting has a value that is not allowed."""


class ShapeError(PortanetError, ValueError):
    """Shapes or axes do not fit."""


class DTypeError(PortanetError, TypeError):
    """A dtype, or an argument's Python type, does not fit."""


class IndexingError(PortanetError, IndexError):
    """An index is out of range or malformed."""


class ExportError(PortanetError, BufferError):
    """Memory cannot be exchanged through DLPack in the way that was asked for."""


class LinAlgError(PortanetError, ValueError):
    """A matrix is singular, or not positive definite."""


class OutOfMemoryError(PortanetError, MemoryError):
    """The device cannot hold a buffer."""


class EngineError(PortanetError, RuntimeError):
    """An engine is unknown or cannot run, or one op was given tensors on two devices."""


class GradientError(PortanetError, RuntimeError):
    """A derivative cannot be taken."""


class TraceError(PortanetError, RuntimeError):
    """A function under `jit` did something that a replay could not repeat."""


class TransformError(PortanetError, RuntimeError):
    """A function under `vmap` or `scan` did something that cannot be done for all examples or steps at once."""


class AnomalyError(PortanetError, FloatingPointError):
    """Under `detect_anomaly`, an op made a NaN or an infinity."""


class FileFormatError(PortanetError, ValueError):
    """A file's contents are not what its reader expects."""


class FileAccessError(PortanetError, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileAccessError, FileNotFoundError):
    """A file or a folder does not exist."""


class DownloadError(PortanetError, OSError):
    """A download failed, or did not match its checksum."""


class PortanetWarning(UserWarning):
    """The category of all of portanet's warnings."""
