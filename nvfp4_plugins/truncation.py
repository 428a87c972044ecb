"""Which tokens a sampler may draw from."""

from typing import NamedTuple


class Truncation(NamedTuple):
    """Applied after the temperature, in this order. Each keeps every token that ties with the last one it keeps."""

    min_p: float = 0.0
    """Keeps the tokens that are at least this many times as likely as the likeliest."""
    top_k: int = 0
    """Keeps this many of those, or all for 0."""
    top_p: float = 1.0
    """Keeps the fewest of those that hold this share of their mass."""

    def settings(self) -> dict[str, float]:
        """The fields that are in use, by the names that both engines give them."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings().items())
