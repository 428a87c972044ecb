from ..prompts.files import BUILT_IN  # noqa: F401
