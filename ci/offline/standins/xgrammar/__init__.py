"""Stands in for the grammar engine, whose classes vLLM names in annotations. Only structured output runs it."""


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (), {})
