"""Finds the plugins that a command line names, and calls their hooks, each with its own settings."""

import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

import pluggy

from ..errors import SettingError, unknown
from . import hookspecs
from .launch import Launch

Requests = dict[str, dict[str, str]]
"""The options of each plugin that a command line names, by the plugin's name."""


def installed() -> set[str]:
    """Returns the names of the plugins that are installed as entry points."""
    return set(entry_points(group=hookspecs.PROJECT).names)


def parse_options(flag: str, pairs: Iterable[str]) -> dict[str, str]:
    """Parses the `KEY=VALUE` pairs given to `flag`. Raises `SettingError` for a malformed one."""
    options: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise SettingError(f"{flag} takes KEY=VALUE, not {pair!r}")
        options[key] = value
    return options


def split_command_line(arguments: Sequence[str]) -> tuple[Requests, list[str]]:
    """Separates `--plugin NAME` and `--NAME KEY=VALUE` from the framework's own arguments, and returns both.

    Raises `SettingError` for an unknown plugin, or for options of a plugin that is not switched on.
    """
    known, rest = installed(), []
    values: dict[str, list[str]] = {f"--{name}": [] for name in ("plugin", *known)}
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag in values:
            values[flag].append(value if equals else next(remaining, ""))
        else:
            rest.append(argument)
    for name in values["--plugin"]:
        if name not in known:
            raise unknown("plugin", name, known)
    for name in known.difference(values["--plugin"]):
        if values[f"--{name}"]:
            raise SettingError(f"--{name} {values[f'--{name}'][0]} has no effect without --plugin {name}: add that")
    return {name: parse_options(f"--{name}", values[f"--{name}"]) for name in values["--plugin"]}, rest


def set_up_process(functions: Iterable[str]) -> None:
    """Calls the functions that `Plugins.setup` names."""
    for name in functions:
        pkgutil.resolve_name(name)()


class Plugins:
    """The plugins of one job, in the order of its command line."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = dict(settings)
        self._manager = pluggy.PluginManager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        for name in self.settings:
            found = entry_points(group=hookspecs.PROJECT, name=name)
            if not found:
                raise SettingError(f"the plugin {name!r} is not installed on this node: install it on every node")
            plugin = found[name].load()
            self._manager.register(plugin() if isinstance(plugin, type) else plugin, name)
        self._manager.check_pending()

    @classmethod
    def requested(cls, requests: Requests) -> "Plugins":
        """Loads the plugins and checks their option keys. `configure` comes next."""
        plugins = cls(dict.fromkeys(requests))
        for name, options in requests.items():
            keys = plugins.option_keys(name)
            for key in options.keys() - set(keys):
                raise unknown(f"--{name} key", key, keys)
        if alone := sorted(plugins.implement("receive_weights") - plugins.implement("export_weights")):
            raise SettingError(f"--plugin {alone[0]} has receive_weights, so it needs export_weights too")
        return plugins

    def option_keys(self, name: str) -> Sequence[str]:
        """Returns the keys that the plugin `name` accepts in `--NAME KEY=VALUE`."""
        return self._call_one(name, "options") or ()

    @property
    def setup(self) -> list[str]:
        """The functions that the plugins' `process_setup` hooks name, for `set_up_process`."""
        return [name for names in self.call("process_setup") for name in names]

    def configure(self, launch: Launch, requests: Requests) -> None:
        """Calls each plugin's `configure` hook, and keeps the result as that plugin's settings."""
        for name, options in requests.items():
            self.settings[name] = self._call_one(name, "configure", launch=launch, options=options)

    def implement(self, hook: str) -> set[str]:
        """Returns the names of the plugins that implement `hook`."""
        return {found.plugin_name for found in getattr(self._manager.hook, hook).get_hookimpls()}

    def call(self, hook: str, **arguments: Any) -> list[Any]:
        """Calls `hook` in every plugin, and returns the results that are not None."""
        results = (self._call_one(name, hook, settings=own, **arguments) for name, own in self.settings.items())
        return [result for result in results if result is not None]

    def merged(self, hook: str, **arguments: Any) -> dict[str, Any]:
        """Calls `hook` and merges the mappings that it returns. Raises `SettingError` if two disagree on a key."""
        merged: dict[str, Any] = {}
        for result in self.call(hook, **arguments):
            for key, value in result.items():
                if key in merged and merged[key] != value:
                    raise SettingError(f"two plugins give {key} different values in {hook}: drop one of them")
                merged[key] = value
        return merged

    def single(self, hook: str, **arguments: Any) -> Any:
        """Calls `hook` and returns its only result, or None. Raises `SettingError` if several plugins return one."""
        results = self.call(hook, **arguments)
        if len(results) > 1:
            raise SettingError(f"only one plugin can implement {hook}: drop all but one of {', '.join(self.settings)}")
        return results[0] if results else None

    def _call_one(self, name: str, hook: str, **arguments: Any) -> Any:
        others = [plugin for other, plugin in self._manager.list_name_plugin() if other != name]
        results = self._manager.subset_hook_caller(hook, others)(**arguments)
        return results[0] if results else None
