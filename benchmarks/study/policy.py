"""The learner: BF16 weights over FP32 masters, as FSDP keeps them."""

import contextlib

import torch
from transformers import AutoModelForCausalLM

from nvfp4_plugins import convert
from nvfp4_plugins.models import strict
from nvfp4_plugins.models.convert import experts_with
from nvfp4_plugins.models.loading import default_device
from nvfp4_plugins.reference.strict import router_weights


class Policy:
    def __init__(self, folder, spec, response_length):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(default_device())
        self._length = response_length
        if spec:
            convert(self.model, spec)

    def logprobs(self, ids):
        """Of each sequence's response, on the CPU: on a shared GPU, each number read back waits for its turn."""
        if strict.is_installed(self.model):
            return strict.score(self.model, ids[:, 1:], 1.0, input_ids=ids[:, :-1])[0][:, -self._length :].cpu()
        logits = self.model(ids[:, :-1], use_cache=False).logits[:, -self._length :]
        return logits.float().log_softmax(-1).gather(-1, ids[:, -self._length :, None])[..., 0].cpu()

    @torch.no_grad()
    def smooth_logprobs(self, ids):
        with experts_with(self.model, activation_scale="none"):
            return self.logprobs(ids)

    @contextlib.contextmanager
    def holding(self, routes):
        """Fills the dictionary `routes` with each router's choice, or repeats the choice that it holds."""

        logits = []

        def hold(experts, inputs):
            x, own, weights = inputs
            held = routes.setdefault(experts, own)
            moved = router_weights(logits.pop().float(), held, True, None).to(weights.dtype)
            return x, held, torch.where((held == own).all(1, keepdim=True), weights, moved)

        with contextlib.ExitStack() as hooks:
            for layer in self.model.base_model.layers:
                hooks.enter_context(layer.mlp.gate.register_forward_hook(lambda _, inputs, out: logits.append(out)))
                hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(hold))
            yield


class Optimizer:
    """AdamW and clipping at verl's defaults."""

    def __init__(self, model, learning_rate):
        self._weights = list(model.parameters())
        self._masters = [weight.detach().float() for weight in self._weights]
        for master in self._masters:
            master.grad = torch.zeros_like(master)
        self._adam = torch.optim.AdamW(self._masters, learning_rate, fused=True)

    def step(self, loss):
        """Returns the gradient's norm before clipping."""
        torch._foreach_copy_([master.grad for master in self._masters], torch.autograd.grad(loss, self._weights))
        norm = torch.nn.utils.clip_grad_norm_(self._masters, 1.0)
        self._adam.step()
        torch._foreach_copy_([weight.data for weight in self._weights], self._masters)
        return norm.item()
