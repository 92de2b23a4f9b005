"""The tests run on the engine that portanet chooses, or that `PORTANET_ENGINE` names."""

import portanet_torch  # noqa: F401
