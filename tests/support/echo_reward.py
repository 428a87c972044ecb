"""The quickstart's reward, as OpenRLHF calls it."""

import torch


def reward_func(queries, prompts, labels, **unused):
    rewards = [query[len(prompt) :].count(label) / 4 for query, prompt, label in zip(queries, prompts, labels)]
    return {"rewards": torch.tensor(rewards), "scores": torch.tensor(rewards), "extra_logs": {}}
