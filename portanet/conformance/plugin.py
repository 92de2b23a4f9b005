"""Makes `--engine` known to `pytest --pyargs portanet.conformance`, and leaves every other run alone."""

from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """pytest reads a conftest's options only where an argument is a path, so the suite's is added as one."""
    targets: list[str] = early_config.known_args_namespace.file_or_dir
    if any(target.startswith(__package__) for target in targets):
        targets.append(str(Path(__file__).parent))
