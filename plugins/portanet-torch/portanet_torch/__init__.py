"""Importing this gives PyTorch the device "portanet", and `torch.compile` the backend of that name."""

import torch

_TESTED = "2.13"

try:
    from portanet_torch.registration import register

    register()
except Exception as error:
    if torch.__version__.startswith(f"{_TESTED}."):
        raise
    raise ImportError(
        f"portanet-torch does not work with PyTorch {torch.__version__} ({error}); "
        f"install the version that it is written for: pip install 'torch=={_TESTED}.*'"
    ) from error
