"""The quickstart with verl's tool agent. The task: call a tool that draws a digit, and then repeat that digit."""

import os
import re
import sys
from pathlib import Path

import echo_task

HERE = Path(__file__).resolve().parent
ROLLOUT = "actor_rollout_ref.rollout"
CALL = '<tool_call>{"name": "draw_digit", "arguments": {}}</tool_call>'
"""In the format of Qwen's models. It is one token here, so that a random model can find it."""


def compute_score(solution_str, **unused):
    """Half for getting the tool's answer, and half for repeating it."""
    answer = re.search(r"</tool_call>[^\n]*\n\?(\d)(.?)", solution_str)
    return 0.0 if answer is None else 0.5 + 0.5 * (answer[1] == answer[2])


def prepare(folder):
    """Writes the model, and returns the arguments for verl."""
    from transformers import AutoTokenizer

    echo_task.write_model(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([CALL])
    tokenizer.chat_template = "{% for m in messages %}?{{ m.content or '' }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return [
        f"actor_rollout_ref.model.path='{folder}'",
        f"reward.custom_reward_function.path='{HERE / 'tool_task.py'}'",
        "data.max_response_length=16",
        f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
        f"{ROLLOUT}.multi_turn.enable=True",
        f"{ROLLOUT}.multi_turn.max_user_turns=1",
        f"{ROLLOUT}.multi_turn.function_tool_path='{HERE / 'tools.py'}'",
    ]


if __name__ == "__main__":
    import run

    out = Path(os.environ.get("QUICKSTART_DIR", HERE.parents[1] / "outputs" / "quickstart")).resolve()
    sys.argv[1:1] = prepare(out / "tool_model")
    run.main()
