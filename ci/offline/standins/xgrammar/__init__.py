"""Stands in for the grammar engine, whose classes vLLM names in annotations. Only structured output runs it."""

import pydantic


class StructuralTag(pydantic.BaseModel):
    """SGLang has fields of this type."""


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (), {})
