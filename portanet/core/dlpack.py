"""Host arrays into DLPack capsules, and out of them.

NumPy makes and consumes the capsules, but has no `bfloat16`. So that passes through NumPy as `uint16`, and the type
code in the capsule is rewritten. The structures are those of dlpack.h, as far as they are read.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portanet.dtypes import bfloat16

HOST = (1, 0)  # kDLCPU, and its only device

_UINT, _BFLOAT = 1, 4
_IS_COPIED = 1 << 1
_MAJOR_VERSION = 1
_VERSIONED, _LEGACY = b"dltensor_versioned", b"dltensor"

# Prototypes of our own, since the argument types of `ctypes.pythonapi`'s functions are shared with other libraries.
_has_name = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


def export_copy(array: NDArray[Any], max_version: tuple[int, int] | None) -> Any:
    """A capsule that owns `array`, which nothing else may hold."""
    is_bfloat = array.dtype.name == bfloat16.name
    array = array.view(np.uint16) if is_bfloat else array
    capsule = array.__dlpack__() if max_version is None else array.__dlpack__(max_version=max_version)
    if (managed := _versioned(capsule)) is not None:
        managed.flags |= _IS_COPIED
    if is_bfloat and (tensor := _tensor(capsule)) is not None:
        tensor.code = _BFLOAT
    return capsule


def host_view(producer: Any) -> NDArray[Any]:
    """Another library's array. One that lies on a device is asked for a copy in host memory."""
    relay = _Relay(producer)
    array = np.from_dlpack(relay)
    return array.view(bfloat16.numpy) if relay.is_bfloat else array


class _Relay:
    """Wraps a producer for `np.from_dlpack`: asks for host memory, and relabels `bfloat16` as `uint16`."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.is_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        if options:  # NumPy calls again without any if the producer is older than they are
            options["dl_device"] = HOST
        capsule = self._producer.__dlpack__(**options)
        tensor = _tensor(capsule)
        if tensor is not None and (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.is_bfloat = _UINT, True
        return capsule


def _versioned(capsule: Any) -> _DLManagedTensorVersioned | None:
    if not _has_name(capsule, _VERSIONED):
        return None
    managed = _DLManagedTensorVersioned.from_address(_address(capsule, _VERSIONED))
    return managed if managed.major == _MAJOR_VERSION else None  # other versions lay the struct out differently


def _tensor(capsule: Any) -> _DLTensor | None:
    """The capsule's `DLTensor`, or None if it is not a capsule of a known version. NumPy then refuses it."""
    if _has_name(capsule, _LEGACY):
        return _DLTensor.from_address(_address(capsule, _LEGACY))
    managed = _versioned(capsule)
    return None if managed is None else managed.dl_tensor
