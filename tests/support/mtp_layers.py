"""Random layers for multi-token prediction, as checkpoints store them and as stock transformers would run them."""

import copy
import json
import tempfile
from pathlib import Path

import torch
from helpers import DEVICE
from safetensors.torch import load_file, save_file
from tiny import HYBRID_FAMILIES, tiny_model

from nvfp4_plugins import convert


class StockMtp:
    """A model of one decoder layer, whose final norm is the MTP layer's, behind two norms and a projection."""

    def __init__(self, family, **changes):
        self.apart = family in HYBRID_FAMILIES
        kind = {"layer_types": ["full_attention"]} if self.apart else {"first_k_dense_replace": 0}
        kind |= {"mlp_layer_types": ["sparse"]} if family == "glm4_moe_lite" else {}
        family = family.replace("qwen3_5_moe", "qwen3_5_moe_text")
        self.model = tiny_model(family, torch.float32, DEVICE, **changes | kind | {"num_hidden_layers": 1})
        self.norms, width = [copy.deepcopy(self.model.model.norm) for _ in range(2)], self.model.config.hidden_size
        for norm in self.norms:
            norm.weight.data += 0.5 * torch.randn_like(norm.weight)
        self.projection = torch.randn(width, 2 * width, device=DEVICE) * 0.03

    def tensors(self, layers):
        """By the names of a checkpoint with that many decoder layers."""
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            saved = load_file(Path(folder, "model.safetensors"))
            saved = {name.replace("language_model.", ""): tensor.clone() for name, tensor in saved.items()}
        inner = {name.removeprefix("model.layers.0."): saved[name] for name in saved if ".layers.0." in name}
        outer = [*(norm.weight.data.cpu() for norm in self.norms), self.projection.cpu(), saved["model.norm.weight"]]
        if self.apart:
            names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
            outer = {f"mtp.{name}.weight": tensor for name, tensor in zip(names, outer)}
            return outer | {f"mtp.layers.0.{name}": tensor for name, tensor in inner.items()}
        names = "enorm", "hnorm", "eh_proj", "shared_head.norm", "embed_tokens", "shared_head.head"
        outer += [saved["model.embed_tokens.weight"], saved["lm_head.weight"]]
        inner |= {f"{name}.weight": tensor for name, tensor in zip(names, outer)}
        return {f"model.layers.{layers}.{name}": tensor for name, tensor in inner.items()}

    def state(self, layers):
        """As a learner's state dict would have it, with fused experts."""
        own = {name: tensor for name, tensor in self.tensors(layers).items() if ".experts." not in name}
        experts = self.model.model.layers[0].mlp.experts.state_dict()
        return own | {f"model.layers.{layers}.mlp.experts.{name}": tensor for name, tensor in experts.items()}

    def add_to(self, folder, copies=True):
        """`copies` repeats the embedding and the head. Megatron-Bridge saves those only for GLM-4.7-Flash."""
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text["mtp_num_hidden_layers" if self.apart else "num_nextn_predict_layers"] = 1
        (folder / "config.json").write_text(json.dumps(config))
        path = folder / "model.safetensors"
        held = {name: tensor.clone() for name, tensor in load_file(path).items()}
        own = self.tensors(text["num_hidden_layers"])
        held |= {name: own[name] for name in own if copies or not name.endswith(("tokens.weight", ".head.weight"))}
        save_file(held, path, {"format": "pt"})
        return self

    def _run(self, body, policy, hidden, next_ids):
        embeddings = policy.get_input_embeddings().weight[next_ids].float()
        joined = torch.cat([norm(x) for norm, x in zip(self.norms, (embeddings, hidden.float()))], -1)
        hidden = body(inputs_embeds=joined @ self.projection.T, use_cache=False).last_hidden_state
        return hidden, hidden @ policy.lm_head.weight.float().T

    @torch.no_grad()
    def loss(self, policy, ids, prompt):
        """The mean cross-entropy of the tokens after the prompt, each predicted from two places before."""
        logits = self._run(self.model.model, policy, policy.model(ids[:, :-2]).last_hidden_state, ids[:, 1:-1])[1]
        return torch.nn.functional.cross_entropy(logits[:, prompt - 2 :].mT, ids[:, prompt:]).item()

    @torch.no_grad()
    def agreement(self, policy, spec, drafts):
        """For each place in a draft, the share of these (text, draft) pairs where this layer would draft the same."""
        body, same = convert(copy.deepcopy(self.model), spec.replace(alignment="experts", kv_cache="bf16")).model, []
        for text, draft in drafts:
            ids = torch.tensor([[*text, *draft]], device=DEVICE)
            hidden = policy.model(ids[:, : len(text) - 1]).last_hidden_state.float()
            for token in draft:
                after, logits = self._run(body, policy, hidden, ids[:, 1 : hidden.shape[1] + 1])
                same.append(logits[0, -1].argmax().item() == token)
                hidden = torch.cat([hidden, after[:, -1:]], 1)
        return torch.tensor(same).view(len(drafts), -1).float().mean(0)
