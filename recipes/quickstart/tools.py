"""The tool of the tool task, as verl's `function_tool_path` takes it."""

import random

from verl.tools.function_tool import function_tool


@function_tool
def draw_digit() -> str:
    """Draws a random digit."""
    return str(random.randrange(10))
