"""Finds the installed engines. A broken plugin breaks only itself."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import NoReturn

import pluggy

from portanet.engines.hooks import EngineFactory, Hooks
from portanet.errors import EngineError


def discover() -> dict[str, EngineFactory]:
    """Every engine's factory, by name. Where a plugin is broken, its factory raises the reason."""
    factories: dict[str, EngineFactory] = {}
    broken: list[tuple[EntryPoint, str]] = []
    # Built-in engines come first, so that no plugin takes their names.
    for entry in sorted(entry_points(group="portanet"), key=lambda e: (not e.module.startswith("portanet."), e.name)):
        try:
            offered = _offered_by(entry)
            if taken := sorted(factories.keys() & offered.keys()):
                raise EngineError(f"the engine name {taken[0]!r} is already taken")
            factories.update(offered)
        except (Exception, SystemExit) as error:
            broken.append((entry, f"the plugin {entry.value} did not load: {error}; repair or uninstall it"))
    for entry, reason in broken:  # last, so that none takes the name of an engine that works
        name = entry.name.lower()
        factories[f"{name}-broken" if name in factories else name] = _failing(reason)
    return factories


def _offered_by(entry: EntryPoint) -> dict[str, EngineFactory]:
    manager = pluggy.PluginManager("portanet")
    manager.add_hookspecs(Hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    results = manager.hook.portanet_engines()
    if not results or not isinstance(results[0], Mapping):
        raise EngineError("it has no @hookimpl portanet_engines() that returns a dict of names and factories")
    return {name.lower(): factory for name, factory in results[0].items()}


def _failing(reason: str) -> EngineFactory:
    def fail() -> NoReturn:
        raise EngineError(reason)

    return fail
