"""The learner's side of the engine tests."""

import torch
from helpers import DEVICE
from tiny import tiny_model

from nvfp4_plugins import convert, record
from nvfp4_plugins.models import strict
from nvfp4_plugins.sync.sender import Sender


def learner(folder, spec, family="qwen3_moe", **changes):
    model = convert(tiny_model(family, torch.float32, DEVICE, **changes), spec)
    model.save_pretrained(folder)
    return model


def prompts():
    """Longer than a chunk of prefill and than a cache block, and two with a common prefix."""
    made = random_prompts([1, 7, 70, 150])
    return [*made, made[-1][:140]]


@torch.no_grad()
def gaps(model, samples, temperature=1.0):
    """The learner's log-probabilities minus the sampler's, in absolute value."""
    differences = []
    for sequence, logprobs in samples:
        ids = torch.tensor([sequence], device=DEVICE)
        if strict.is_installed(model):
            ours = strict.score(model, ids[:, 1:], temperature, input_ids=ids[:, :-1])[0][0]
        else:
            ours = (
                (model(ids[:, :-1]).logits[0].float() / temperature).log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]
            )
        differences.append((ours[-len(logprobs) :].cpu() - torch.tensor(logprobs)).abs())
    return torch.cat(differences)


def with_bf16_cache(model):
    """The control for the 8-bit cache: the same learner, changed in place, without its rounding."""
    return convert(model, record.recorded_spec(model.config).replace(kv_cache="bf16"))


def stream(model, version=1, max_bytes=1 << 30):
    return Sender(model, record.recorded_spec(model.config))(model.state_dict(), DEVICE, max_bytes, version)


def random_prompts(lengths, vocabulary=331):
    return [torch.randint(vocabulary, (length,)).tolist() for length in lengths]


def optimizer_step(model, lr=1e-3):
    """A real step on FP32 masters. Returns the gradient's norm."""
    ids = torch.randint(model.config.get_text_config().vocab_size, (2, 64), device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        model(ids, labels=ids, use_cache=False).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.Adam(model.parameters(), lr).step()
    model.zero_grad()
    return norm.item()
