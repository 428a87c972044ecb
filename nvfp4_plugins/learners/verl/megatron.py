"""verl's Megatron engine with the plugins' hooks. `model.external_lib` imports this."""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.megatron_utils import get_hf_model_checkpoint_path, load_megatron_model_to_gpu
from verl.workers.engine import EngineRegistry
from verl.workers.engine.megatron import MegatronEngineWithLMHead

from ...decoder.families import describe
from ...decoder.mtp import describe_mtp
from ...errors import SettingError
from ...models.layout import skeleton, transformers_config
from ...plugins.hookspecs import Strict
from ..megatron import strict
from ..megatron.experts import replace_experts
from ..megatron.export import State
from .hooked import Hooked
from .job import VENDOR, current_job
from .ratio import RatioPass
from .vocabulary import banned_ids, hide_ids, ids_to_keep, sampled_ids


@EngineRegistry.register(model_type="language_model", backend="megatron", device="cuda", vendor=VENDOR)
class Engine(Hooked, RatioPass, MegatronEngineWithLMHead):
    """Replaces the experts, or the whole forward pass under strict alignment, and exports weights through a twin."""

    def _build_megatron_module(self) -> Any:
        chunks, plugins, config = super()._build_megatron_module(), current_job().plugins, self.model_config.hf_config
        experts = plugins.single("replace_experts", config=config, role=self._role)
        self._strict = isinstance(experts, Strict)
        self._scorer: Any = current_job().scorer(self._role)
        if self._strict != (self._scorer is not None):
            raise SettingError("under Megatron a plugin must return both a scorer and Strict, or neither")
        if self._strict:
            # Megatron-Bridge and the sampler build the stored model, without verl's `override_config`, so we do too.
            strict.install(chunks, describe(transformers_config(self.bridge.hf_pretrained.config)), experts)
        elif experts:
            replace_experts(chunks, experts)
        if self._role == "actor" and plugins.implement("export_weights"):
            twin = skeleton(config, self.model_config.trust_remote_code)
            self._start_exporter(twin)
            mtp = describe_mtp(config) if self._strict and self.tf_config.mtp_num_layers else None
            self._twin_state = State(chunks, twin, self.bridge, mtp)
        self._limit = sampled_ids(self.model_config) if self._strict else ids_to_keep(self.model_config, self._role)
        self._banned = banned_ids(self.model_config)
        return chunks

    def _maybe_enable_fused_kernels(self) -> None:
        if self._strict:
            # The fused kernels avoid keeping the logits. Strict scoring gets the same effect by recomputing them.
            self._recomputes_logits, self.engine_config.use_fused_kernels = self.engine_config.use_fused_kernels, False
        super()._maybe_enable_fused_kernels()

    def forward_backward_batch(self, data: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._strict:
            tensordict_utils.assign_non_tensor(data, use_fused_kernels=False)
        return super().forward_backward_batch(data, *arguments, **keywords)

    def _score(self, hidden: Tensor, label: Tensor, batch: Any, calculate_entropy: bool, **unused: Any) -> Any:
        temperature, *others = torch.as_tensor(batch["temperature"]).unique().tolist()
        if others:
            raise SettingError("strict alignment needs one temperature for a whole batch: use alignment=experts")
        options = {"recompute": self._recomputes_logits, "banned": self._banned, "scorer": self._scorer.score_logits}
        logprobs, entropy = strict.score(self.module[-1], hidden, label, temperature or 1.0, self._limit, **options)
        return {"log_probs": logprobs, **({"entropy": entropy} if calculate_entropy else {})}

    def _lm_head_logits_processor(self, logits: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if self._strict:
            return self._score(logits, *arguments, **keywords)
        if self._limit:
            first = parallel_state.get_tensor_model_parallel_rank() * logits.shape[-1]
            hide_ids(logits, self._limit, self._banned, first)
        return super()._lm_head_logits_processor(logits, *arguments, **keywords)

    @torch.no_grad()
    def _gather_parameters(self) -> None:
        """All-gathers the updated parameters now. `overlap_param_gather` would wait for the next forward pass."""
        for chunk in self.module:
            if chunk.ddp_config.overlap_param_gather:
                load_megatron_model_to_gpu([chunk], load_grad=False)
                chunk.start_param_sync(force_sync=True)

    def _state(self) -> State:
        load_megatron_model_to_gpu(self.module, load_grad=False)
        self._gather_parameters()
        return self._twin_state

    def postprocess_micro_batch_func(
        self, output: Any, data: Any, forward_only: bool, *arguments: Any, **keywords: Any
    ) -> tuple[Any, ...]:
        result = super().postprocess_micro_batch_func(output, data, forward_only, *arguments, **keywords)
        if not forward_only:
            self._note_update(data, result[-1])
        return result

    def save_checkpoint(self, local_path: str, *arguments: Any, **keywords: Any) -> None:
        # verl saves no transformers config with Megatron's own format, but the plugins record their settings in it.
        if torch.distributed.get_rank() == 0:
            self.model_config.hf_config.save_pretrained(get_hf_model_checkpoint_path(local_path))
        self._gather_parameters()
        super().save_checkpoint(local_path, *arguments, **keywords)
