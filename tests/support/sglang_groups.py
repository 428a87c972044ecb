"""Requests for SGLang's data-parallel groups."""

import asyncio

from learning import gaps, random_prompts

TWO_GROUPS = {"dp_size": 2, "enable_dp_attention": True}


def answers(started, *lengths_by_group):
    """Sends each group prompts of its lengths, and returns (prompt, output) pairs. They end at different steps."""

    async def ask(group, prompt, tokens):
        settings = {"max_new_tokens": tokens, "ignore_eos": True}
        options = {"input_ids": prompt, "return_logprob": True, "routed_dp_rank": group}
        return prompt, await started.async_generate(None, settings, **options)

    async def ask_all():
        requests = [(n, prompt) for n, lengths in enumerate(lengths_by_group) for prompt in random_prompts(lengths)]
        return await asyncio.gather(*(ask(*request, 4 + n) for n, request in enumerate(requests)))

    return started.loop.run_until_complete(asyncio.wait_for(ask_all(), 300))


def gap(started, model, *lengths_by_group):
    samples = []
    for prompt, output in answers(started, *lengths_by_group):
        logprobs, ids, _ = zip(*output["meta_info"]["output_token_logprobs"])
        samples.append(([*prompt, *ids], list(logprobs)))
    return gaps(model, samples)
