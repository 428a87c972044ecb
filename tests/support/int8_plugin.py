"""A plugin that knows nothing of NVFP4. It syncs a model's matrices as INT8 rows, and scores in FP32."""

import torch

from nvfp4_plugins.errors import SyncError
from nvfp4_plugins.plugins import hookimpl

VERSION, SCALES = "int8.version", ".int8_scales"


def checksum(tensors):
    """The sum of the BF16 bits, which stays the same when an engine fuses matrices or pads them with zeros."""
    return sum(int(tensor.bfloat16().view(torch.int16).sum()) for tensor in tensors) % (1 << 24)


def decode(codes, scales):
    return (codes * scales).bfloat16()


class Exporter:
    def __call__(self, state, device, max_bytes, version):
        masters, decoded = [], []
        for name, shard in state.items():
            masters.append(weight := shard.full_tensor().to(device, torch.float32))
            if weight.dim() == 2:
                scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
                codes = (weight / scales).round().to(torch.int8)
                decoded.append(decode(codes, scales))
                yield name + SCALES, scales
                yield name, codes
            else:
                decoded.append(weight)
                yield name, weight
        yield VERSION, torch.tensor([version], dtype=torch.int32, device=device)
        self.statistics = {"checksum": checksum(decoded), "masters": checksum(masters)}


class Receiver:
    def __init__(self, model):
        self._model = model
        self.restart()

    def restart(self):
        self._scales, self._version = None, None

    def receive(self, tensors):
        for name, tensor in tensors:
            if name == VERSION:
                self._version = int(tensor)
            elif name.endswith(SCALES):
                self._scales = tensor.clone()
            else:
                weight = decode(tensor, self._scales) if tensor.dtype == torch.int8 else tensor
                self._model.load_weights([(name, weight)])

    def finish(self):
        if self._version is None:
            raise SyncError("the INT8 stream has no end")
        print(f"INT8 sampler holds {checksum(self._model.parameters())}", flush=True)

    def require(self, version):
        if version != self._version:
            raise SyncError(f"a sync was skipped: the INT8 sampler holds version {self._version}")


class Scorer:
    def score_batch(self, model, batch):
        print("INT8 scores a batch", flush=True)
        inputs = {"attention_mask": batch.attention_mask, "position_ids": batch.position_ids, "use_cache": False}
        logits = model.lm_head(model.base_model(batch.input_ids, **inputs).last_hidden_state)
        return self.score_logits(logits, batch.labels, batch.temperature, batch.limit)

    def score_logits(self, logits, labels, temperature, limit=None):
        policy = torch.distributions.Categorical(logits=logits[..., :limit].float() / temperature)
        return policy.log_prob(labels), policy.entropy()


@hookimpl
def scorer():
    return Scorer()


@hookimpl
def export_weights():
    return Exporter()


@hookimpl
def receive_weights(model):
    return Receiver(model)


@hookimpl
def rollout_metrics(rollout):
    return {"int8/gap": (rollout.learner_logprobs - rollout.sampler_logprobs)[rollout.mask].abs().mean().item()}


@hookimpl
def step_metrics(step):
    return {f"int8/{name}": value for name, value in {"bytes": step.sync_bytes, **step.export_statistics}.items()}
