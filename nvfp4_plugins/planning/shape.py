"""The sizes of a model that its costs depend on."""

import re
from typing import Any

from ..decoder.families.common import head_size
from ..errors import SettingError
from ..learners.megatron.settings import STRICT_FAMILIES
from ..models.experts import shapes
from ..models.layout import find_experts, layer_count, sampler_bytes
from ..models.loading import load_skeleton
from ..operands import delta_page_size
from ..pages import stored_head_size
from ..ranks import check_heads
from ..sequences import KEY_TILE
from ..spec import ExecutionSpec


class Shape:
    """A model's sizes, read from its skeleton on the meta device. Weights are counted in parameters, not bytes."""

    def __init__(self, config: Any) -> None:
        self.config, self._model = config, load_skeleton(config)
        text = config.get_text_config()
        self._sampler_bytes: dict[ExecutionSpec, int] = {}
        self._quantized_layers: dict[ExecutionSpec | None, int] = {None: 0}
        found = find_experts(self._model, ExecutionSpec().unquantized())
        for name in ("num_experts_per_tok", "num_attention_heads", "num_key_value_heads", "max_position_embeddings"):
            if type(value := getattr(text, name, None)) is not int or value < 1:
                raise SettingError(f"the model's config has {name}={value}, and a plan needs a positive whole number")
        self.layers, self.expert_layers = layer_count(config), sorted(found)
        self.experts, self.hidden, self.inner = shapes(found[self.expert_layers[0]][1])[1]
        self.top_k: int = text.num_experts_per_tok
        if self.top_k > self.experts:
            raise SettingError(f"the model's config has num_experts_per_tok={self.top_k}, but {self.experts} experts")
        self.vocabulary: int = text.vocab_size
        self.positions: int = text.max_position_embeddings

        sizes = {name: parameter.numel() for name, parameter in self._model.named_parameters()}
        self.parameters = sum(sizes.values())
        self.expert = 3 * self.hidden * self.inner
        self.shared = sum(size for name, size in sizes.items() if re.search(r"\.shared_(experts?|mlp)\.", name))
        self.head = self.vocabulary * self.hidden
        self.embeddings = self.head * (1 if getattr(config, "tie_word_embeddings", False) else 2)
        routed = self.expert * self.experts * len(found)
        self.dense = self.parameters - routed - self.shared - self.embeddings
        self.dense_by_layer = [-self.expert * self.experts * (index in found) for index in range(self.layers)]
        """Each layer's parameters without its routed experts."""
        for name, size in sizes.items():
            if (match := re.search(r"model\.layers\.(\d+)\.", name)) and int(match[1]) < self.layers:
                self.dense_by_layer[int(match[1])] += size
        self.beside_layers = self.dense + self.shared - sum(self.dense_by_layer)
        self.unsharded = sum(size for name, size in sizes.items() if re.search(r"\.(gate|q_a_proj|kv_a_\w+)\.", name))
        """The routers and the projections to latents, which Megatron's tensor parallelism leaves whole."""

        kinds = list(getattr(text, "layer_types", None) or ())
        self._window = getattr(text, "sliding_window", None) or 0
        self.window_layers = kinds.count("sliding_attention") if self._window else 0
        self.delta_nets = kinds.count("linear_attention") if hasattr(text, "linear_num_value_heads") else 0
        recurrent = sum(kind in ("linear_attention", "mamba", "conv") for kind in kinds)
        self.attention_layers = max(1, self.layers - recurrent - self.window_layers)
        """The number of layers that attend to the whole sequence."""
        self.heads: int = text.num_attention_heads
        self._stored_heads: int = text.num_key_value_heads
        if latent := getattr(text, "kv_lora_rank", None):
            self.attention_width = self.heads * (text.qk_nope_head_dim + text.qk_rope_head_dim + text.v_head_dim) // 2
            self._kv_heads, self._kv_width = 1, latent + text.qk_rope_head_dim
            self.decode_width = self.heads * (latent + self._kv_width) // 2
            """`attention_width` in a decode step, where every head multiplies with the whole latent."""
        else:
            self.attention_width = self.decode_width = self.heads * head_size(text)
            self._kv_heads, self._kv_width = text.num_key_value_heads, 2 * head_size(text)
        self.suits_megatron = config.model_type in STRICT_FAMILIES and not (latent and not text.q_lora_rank)
        """Whether alignment can be strict under Megatron."""
        self._splits: dict[int, bool] = {}

    def splits_over(self, ranks: int) -> bool:
        """Whether that many ranks can each attend with whole heads."""
        if ranks not in self._splits:
            try:
                check_heads(self.config, ranks)
                self._splits[ranks] = True
            except SettingError:
                self._splits[ranks] = False
        return self._splits[ranks]

    def shards_over(self, ranks: int) -> bool:
        """Whether Megatron can have this tensor parallel size, with whole KV heads and without padding."""
        return self._stored_heads % ranks == self.vocabulary % ranks == self.inner % ranks == 0

    def cache_bytes(self, ranks: int, kv_cache: str = "bf16") -> int:
        """Returns one token's KV cache on one rank. With fewer KV heads than ranks, the heads are replicated."""
        width = 2 * stored_head_size(self._kv_width // 2) if kv_cache == "int8" else self._kv_width
        return 2 * self.attention_layers * max(1, self._kv_heads // ranks) * width

    def sequence_bytes(self, ranks: int, strict: bool, kv_cache: str = "bf16") -> int:
        """What a sequence of any length adds to the cache on one rank: its windows and its delta nets' states."""
        one_layer = self.cache_bytes(ranks, kv_cache) // self.attention_layers
        windows = self.window_layers * (self._window + KEY_TILE) * one_layer  # a window starts inside a block
        if not self.delta_nets:
            return windows
        text = self.config.get_text_config()
        heads, key, value = text.linear_num_value_heads, text.linear_key_head_dim, text.linear_value_head_dim
        channels, taps = 2 * text.linear_num_key_heads * key + heads * value, text.linear_conv_kernel_dim
        # vLLM's own model has an FP32 state and the convolution's earlier inputs.
        page = (
            delta_page_size(heads, value, channels, taps) if strict else 2 * heads * key * value + (taps - 1) * channels
        )
        return windows + 2 * self.delta_nets * page // ranks

    def quantized_layers(self, spec: ExecutionSpec | None) -> int:
        """How many expert layers the spec quantizes."""
        if spec and spec not in self._quantized_layers:
            self._quantized_layers[spec] = sum(spec.for_layer(at, self.layers).quantized for at in self.expert_layers)
        return self._quantized_layers[spec]

    def sampler_bytes(self, spec: ExecutionSpec) -> int:
        """The size of a sampler's weights under the spec."""
        if spec not in self._sampler_bytes:
            self._sampler_bytes[spec] = sampler_bytes(self._model, spec)
        return self._sampler_bytes[spec]
