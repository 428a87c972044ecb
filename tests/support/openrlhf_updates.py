"""A program: OpenRLHF's real actor trains on made-up rollouts, in one process without Ray or a sampler.

It prints how far the log-ratios that the loss got lie from those of a separate unquantized model.
"""

import copy
import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import ray
import torch
from openrlhf.trainer.ppo_utils.experience import Experience
from openrlhf.trainer.ray.ppo_actor import PolicyModelActor
from openrlhf.utils import get_strategy
from openrlhf_runs import arguments
from transformers import AutoModelForCausalLM

from nvfp4_plugins import ExecutionSpec, convert
from nvfp4_plugins.learners.openrlhf import entry, learner
from nvfp4_plugins.models import strict

SEQUENCES = 16


class Parsed(Exception):
    pass


def parse(folder, more):
    def stop():
        raise Parsed(sys._getframe(1).f_locals["args"])

    with mock.patch.object(ray, "is_initialized", stop):
        try:
            entry.run([*arguments(folder), *more])
        except Parsed as parsed:
            return pickle.loads(pickle.dumps(parsed.args[0]))  # as a worker gets them


def rollout(worker):
    lengths = torch.randint(5, 12, (SEQUENCES,))
    ids, real = torch.randint(2, 14, (SEQUENCES, 12)), torch.arange(12) < lengths[:, None]
    actions = real[:, 1:] & (torch.arange(11) >= 2)
    old = worker.forward(ids, actions, real.long())
    logprobs = {"action_log_probs": old, "rollout_log_probs": old, "advantages": torch.randn(old.shape)}
    return Experience(ids, real.long(), actions, **logprobs, total_length=lengths)


@torch.no_grad()
def scores(model, experience):
    """Strict alignment makes them independent of the batch."""
    ids = experience.sequences
    return strict.score(model, ids[:, 1:], 1.0, input_ids=ids[:, :-1])[0]


def observe(worker, twin):
    trainer, model, errors, own_errors = worker.trainer, worker.actor.model.module, [], []
    twin.load_state_dict(model.state_dict())
    before, step, loss = copy.deepcopy(twin), trainer.training_step, trainer.actor_loss_fn

    def watched(experience, *rest):
        twin.load_state_dict(model.state_dict())
        want, mask = scores(twin, experience) - scores(before, experience), experience.action_mask
        own_errors.append((scores(model, experience) - experience.action_log_probs - want)[mask].abs().max().item())

        def compare(module, inputs, output):
            errors.append((inputs[0] - inputs[1] - want)[mask].abs().max().item())

        with loss.register_forward_hook(compare):
            return step(experience, *rest)

    worker.append(rollout(worker))
    with mock.patch.object(trainer, "training_step", watched):
        status = worker.fit()
    cost = learner.status.take().ratio_cost
    seen = {"error": max(errors), "error of W4A4": max(own_errors), "passes": cost.scored / cost.trained}
    return seen | {name: status[name] for name in ("vllm_kl", "actor_grad_norm")}


def main(folder, *more):
    sizes = "--rollout.batch_size 2 --train.batch_size 4 --train.micro_batch_size 2 --train.max_tokens_per_gpu 24"
    args = parse(folder, [*sizes.split(), *more])
    args.ds.attn_implementation = "sdpa"  # dynamic batches ask for FlashAttention, which strict never calls
    worker = object.__new__(PolicyModelActor.__ray_actor_class__)
    worker.init_model_from_pretrained(get_strategy(args), args.actor.model_name_or_path, max_steps=100)
    twin = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16)
    convert(twin, ExecutionSpec().unquantized())
    seen = []
    for worker.trainer.max_epochs in (1, 2):
        seen.append(observe(worker, twin))
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
