"""The min-p, top-k and top-p settings, which limit the tokens that a sampler may draw."""

from typing import NamedTuple


class Truncation(NamedTuple):
    """Filters that apply after the temperature, in this order. Each keeps all tokens that tie with its last one."""

    min_p: float = 0.0
    """Keeps the tokens that are at least this many times as likely as the likeliest."""
    top_k: int = 0
    """Keeps this many of the remaining tokens, or all of them if it is 0."""
    top_p: float = 1.0
    """Keeps the fewest remaining tokens that hold this share of the remaining probability."""

    def settings(self) -> dict[str, float]:
        """Returns the fields that differ from their defaults, under the names that vLLM and SGLang use."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings().items())
