"""portanet and its rivals, behind the few calls that a workload needs. Each is made in a process of its own."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_info

import portanet as pn
from portanet.distributed.cores import allowed_cores
from portanet.distributed.local import launcher
from portanet.engines import DeviceInfo, registry

Follows = Literal["any device", "a gpu", "nothing"]


@dataclass(frozen=True)
class Place:
    """One of portanet's devices."""

    name: str
    info: DeviceInfo

    @property
    def is_gpu(self) -> bool:
        return self.info.kind == "gpu"


class UnavailableError(Exception):
    """A rival cannot take part. The message says why."""


class Framework:
    """The defaults are those of a library that works on NumPy's arrays."""

    package: ClassVar[str]
    distribution: ClassVar[str] = ""
    """What pip calls the package, if that is another name."""
    follows: ClassVar[Follows] = "nothing"
    """Which of portanet's devices it runs on too. For the others it runs on the host, and is given no place."""
    runs_on = "host"

    def __init__(self, place: Place | None) -> None:
        self.module: Any = importlib.import_module(self.package)

    def about(self) -> dict[str, Any]:
        """For the report."""
        return {"version": str(self.module.__version__), "device": self.runs_on}

    def put(self, array: NDArray[Any]) -> Any:
        return array

    def get(self, tensor: Any) -> NDArray[Any]:
        return np.array(tensor)

    def wait(self) -> None:
        """Return when all queued work is done."""

    def require_the_gpu(self) -> None:
        """Refuse to run on the host while portanet is on a GPU."""

    def gpu_peak(self) -> int:
        """The most bytes that it has held outside the process's own memory."""
        return 0

    def release(self) -> None:
        """Give back the memory that it keeps for reuse."""


class Portanet(Framework):
    package = "portanet"
    follows: ClassVar[Follows] = "any device"

    def __init__(self, place: Place | None) -> None:
        super().__init__(place)
        self._device = registry.resolve(place.name if place else "cpu")
        self.runs_on = str(self._device)
        pn.set_engine(self._device)

    def put(self, array: NDArray[Any]) -> Any:
        return pn.asarray(array)

    def wait(self) -> None:
        pn.synchronize()

    def gpu_peak(self) -> int:
        return pn.memory_stats().peak if self._device.info.kind == "gpu" else 0

    def release(self) -> None:
        pn.empty_cache()


class PortanetOnHost(Portanet):
    """The `cpu` engine, which computes the expected results if PyTorch is absent."""

    follows = "nothing"


class PortanetWithGguf(Portanet):
    """For rows that write a GGUF file. Without the package they are absent, as a rival would be."""

    package = "gguf"

    def about(self) -> dict[str, Any]:
        return {"version": metadata.version(self.package), "device": self.runs_on}


class PortanetOnRanks(Framework):
    """Starts portanet under mpiexec. Without MPI it is absent, as a rival would be."""

    package = "mpi4py"
    follows: ClassVar[Follows] = "any device"

    def __init__(self, place: Place | None) -> None:
        try:
            launcher(1)
        except pn.distributed.JobError as error:
            raise UnavailableError(str(error)) from None
        super().__init__(place)
        self.runs_on = place.name if place else "cpu"


class NumPy(Framework):
    package = "numpy"

    def about(self) -> dict[str, Any]:
        keys = ("internal_api", "version", "architecture", "num_threads")
        return super().about() | {"blas": [{key: pool.get(key) for key in keys} for pool in threadpool_info()]}


class SciPy(NumPy):
    package = "scipy"

    def __init__(self, place: Place | None) -> None:
        super().__init__(place)
        importlib.import_module("scipy.linalg")


class Torch(Framework):
    package = "torch"
    follows: ClassVar[Follows] = "a gpu"

    def __init__(self, place: Place | None) -> None:
        super().__init__(place)
        importlib.import_module("torch._dynamo")  # else the first optimizer imports it while it is being timed
        self.device = "cpu"
        self._gpu: Any = None
        self._place = place
        if place:
            self._find(place)
        backends = self.module.backends
        backends.cudnn.benchmark = True
        backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False  # portanet never uses TF32

    def _find(self, place: Place) -> None:
        for kind in ("cuda", "xpu"):  # ROCm answers as CUDA
            backend = getattr(self.module, kind)
            for index in range(backend.device_count() if backend.is_available() else 0):
                properties = backend.get_device_properties(index)
                if _is_named(place, properties.name, getattr(properties, "gcnArchName", "").partition(":")[0]):
                    backend.set_device(index)
                    self.device = self.runs_on = f"{kind}:{index}"
                    self._gpu = backend
                    return

    def about(self) -> dict[str, Any]:
        return super().about() | {"threads": self.module.get_num_threads()}

    def put(self, array: NDArray[Any]) -> Any:
        if array.dtype == pn.bfloat16.numpy:  # which PyTorch neither takes from NumPy nor gives to it
            return self.put(array.view(np.int16)).view(self.module.bfloat16)
        return self.module.asarray(array, device=self.device, copy=True)  # its own memory is better aligned

    def get(self, tensor: Any) -> NDArray[Any]:
        tensor = tensor.detach().cpu()
        return np.array((tensor.float() if tensor.dtype is self.module.bfloat16 else tensor).numpy())

    def require_the_gpu(self) -> None:
        if self._place and not self._gpu:
            raise UnavailableError(f"this build of PyTorch does not find {self._place.info.name}")

    def wait(self) -> None:
        if self._gpu:
            self._gpu.synchronize()

    def gpu_peak(self) -> int:
        return int(self._gpu.max_memory_allocated()) if self._gpu else 0

    def release(self) -> None:
        if self._gpu:
            self._gpu.empty_cache()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


class CompiledTorch(Torch):
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        mode = "reduce-overhead" if self._gpu else None
        compiled: Callable[..., Any] = self.module.compile(function, fullgraph=True, dynamic=False, mode=mode)
        return compiled


class TorchOnPortanet(Torch):
    """PyTorch, with the device that the portanet-torch plugin gives it."""

    follows: ClassVar[Follows] = "any device"

    def __init__(self, place: Place | None) -> None:
        self._portanet = Portanet(place)
        if not find_spec("portanet_torch"):
            raise UnavailableError("it is not installed (`pip install plugins/portanet-torch`)")
        importlib.import_module("portanet_torch")
        super().__init__(None)
        self.device, self.runs_on = "portanet", self._portanet.runs_on

    def put(self, array: NDArray[Any]) -> Any:
        return self.module.from_numpy(array).to(self.device)

    def wait(self) -> None:
        self.module.portanet.synchronize()

    def gpu_peak(self) -> int:
        return self._portanet.gpu_peak()

    def release(self) -> None:
        self.module.portanet.empty_cache()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled: Callable[..., Any] = self.module.compile(function, backend="portanet")
        return compiled


class Jax(Framework):
    package = "jax"
    follows: ClassVar[Follows] = "a gpu"

    def __init__(self, place: Place | None) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the others need the GPU's memory too
        if place is None:
            os.environ["JAX_PLATFORMS"] = "cpu"
        super().__init__(place)
        same = [device for device in self.module.devices() if place and _is_named(place, device.device_kind)]
        self._device = (same or self.module.devices("cpu"))[0]
        self.module.config.update("jax_default_device", self._device)
        self.runs_on = "host" if self._device.platform == "cpu" else str(self._device)

    def put(self, array: NDArray[Any]) -> Any:
        return self.module.device_put(array, self._device)


class OnOpenCL(Framework):
    """Runs on the very device that portanet does."""

    package = "pyopencl"
    follows: ClassVar[Follows] = "any device"

    def __init__(self, place: Place | None) -> None:
        assert place is not None
        os.environ["POCL_WORK_GROUP_SPECIALIZATION"] = "1"  # PoCL's default, which portanet changes to suit itself
        self.runs_on, self.device = place.name, opencl_device(place)
        if self.device is None:
            raise UnavailableError(f"{place.name} is not an OpenCL device")
        super().__init__(place)

    def about(self) -> dict[str, Any]:
        return {"version": metadata.version(self.package), "device": self.runs_on}


class Tinygrad(OnOpenCL):
    package = "tinygrad"

    def __init__(self, place: Place | None) -> None:
        os.environ |= {"DEV": "CL", "TRAINING": "1"}
        super().__init__(place)
        import ctypes

        from tinygrad.runtime.ops_cl import CLDevice, cl

        # By itself it sees only the first platform.
        CLDevice.device_ids = (cl.cl_device_id * 1)(ctypes.cast(self.device.int_ptr, cl.cl_device_id))

    def about(self) -> dict[str, Any]:
        return super().about() | {"beam": os.environ.get("BEAM", "0")}

    def put(self, array: NDArray[Any]) -> Any:
        return self.module.Tensor(array.astype(np.int32) if array.dtype == np.int64 else array).realize()


class Driver(OnOpenCL):
    """OpenCL itself."""

    def __init__(self, place: Place | None) -> None:
        super().__init__(place)
        self._context = self.module.Context([self.device])  # on Intel's runtime, a queue does not keep it alive
        self.queue = self.module.CommandQueue(self._context)

    def put(self, array: NDArray[Any]) -> Any:
        from pyopencl.array import to_device

        return to_device(self.queue, array)

    def get(self, tensor: Any) -> NDArray[Any]:
        return np.asarray(tensor.get())

    def wait(self) -> None:
        self.queue.finish()


class CLBlast(Driver):
    def __init__(self, place: Place | None) -> None:
        import ctypes.util

        super().__init__(place)
        self._name = ctypes.util.find_library("clblast")
        if self._name is None:
            raise UnavailableError("it is not installed (on Debian, `apt install libclblast1`)")
        self.library = ctypes.CDLL(self._name)

    def about(self) -> dict[str, Any]:
        return super().about() | {"version": self._name}


class OnnxRuntime(Framework):
    """With all its graph optimizations, and a thread for each core that portanet may use."""

    package = "onnxruntime"
    distribution = "onnx onnxruntime"

    def session(self, model: bytes) -> Any:
        options = self.module.SessionOptions()
        options.intra_op_num_threads = len(allowed_cores())
        return self.module.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class LlamaCpp(Framework):
    """As llama-cpp-python builds it for this machine, with a thread for each core that portanet may use."""

    package = "llama_cpp"
    distribution = "llama-cpp-python"

    def load(self, file: Path, length: int, has_flash_attention: bool) -> Any:
        threads = len(allowed_cores())
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": has_flash_attention}
        return self.module.Llama(str(file), n_ctx=max(length, 512), verbose=False, **options)

    def quantize(self, source: Path, target: Path, kind: str) -> None:
        settings = self.module.llama_model_quantize_default_params()
        settings.ftype = getattr(self.module, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
        if self.module.llama_model_quantize(os.fsencode(source), os.fsencode(target), settings):
            raise UnavailableError(f"llama.cpp could not quantize to {kind}")


RIVALS: dict[str, type[Framework]] = {
    "torch": Torch,
    "torch.compile": CompiledTorch,
    "jax": Jax,
    "tinygrad": Tinygrad,
    "numpy": NumPy,
    "scipy": SciPy,
    "clblast": CLBlast,
    "driver": Driver,
    "llama.cpp": LlamaCpp,
    "onnxruntime": OnnxRuntime,
}
FRAMEWORKS: dict[str, type[Framework]] = {
    "portanet": Portanet,
    "portanet's cpu engine": PortanetOnHost,
    "gguf": PortanetWithGguf,
    "mpi4py": PortanetOnRanks,
    "portanet-torch": TorchOnPortanet,
    **RIVALS,
}


def opencl_device(place: Place) -> Any:
    """The `pyopencl.Device` behind a place, or None."""
    device = getattr(registry.resolve(place.name).engine, "device", None)
    return device if type(device).__module__.startswith("pyopencl") else None


def _is_named(place: Place, *names: str) -> bool:
    """Whether another API's names are those of this GPU. OpenCL's may say more, as in "gfx90a:xnack-"."""
    return any(name and name.lower() in place.info.name.lower() for name in names)
