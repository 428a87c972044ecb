"""Reads the YAML that users write: spec files and the values of options."""

from typing import Any

import yaml

from .errors import SettingError

MAX_DEPTH = 16


def read_yaml(text: str | bytes) -> Any:
    """Parses one YAML document, in time and memory proportional to its length.

    Raises SettingError for bad syntax, duplicate keys, deep nesting, or an alias of a list or mapping.
    """
    try:
        return yaml.load(text, _Loader)
    except SettingError:
        raise
    except Exception as error:  # beside YAMLError, PyYAML passes on what building a date or a number raises
        raise SettingError(f"not valid YAML: {' '.join(str(error).split())}") from None


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        alias, line = self.check_event(yaml.AliasEvent), self.peek_event().start_mark.line + 1
        if self._depth == MAX_DEPTH:
            raise SettingError(f"line {line} is nested more than {MAX_DEPTH} levels deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # Such aliases multiply: a few hundred bytes can stand for gigabytes.
        if alias and not isinstance(node, yaml.ScalarNode):
            raise SettingError(f"line {line} has an alias of a list or mapping: write the value out")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Rejects duplicate keys, of which PyYAML would silently keep the last."""
        seen = set()
        for name in (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if name in seen:
                raise SettingError(f"the key {name!r} is given twice")
            seen.add(name)
        return super().construct_mapping(node, deep)
