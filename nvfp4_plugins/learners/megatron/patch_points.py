"""The patch points in megatron-core and Megatron-Bridge: the names that the adapter replaces or relies on."""

RELEASES = ("0.19.2",)
"""The supported megatron-core releases under verl, whose engine cannot import 0.20 or later."""

CORE = (
    # We read its layer_number, ep_group and experts.
    "megatron.core.transformer.moe.moe_layer:MoELayer",
    # Replaced on each instance, as is the forward of the linears inside.
    "megatron.core.transformer.moe.experts:TEGroupedMLP.forward",
    "megatron.core.transformer.moe.experts:SequentialMLP.forward",
    # Under strict alignment this is replaced on each instance, as is the forward of the modules with parameters.
    "megatron.core.models.gpt:GPTModel.forward",
    "megatron.core.models.gpt:GPTModel.shared_embedding_or_output_weight",
    *(f"megatron.core.models.gpt:GPTModel.{name}" for name in ("_preprocess", "_postprocess")),
    "megatron.core.tensor_parallel:all_to_all",
    "megatron.core.transformer.moe.router:TopKRouter.routing",
    "megatron.core.transformer.moe.router:TopKRouter.is_aux_loss_enabled",
    "megatron.core.tensor_parallel:scatter_to_sequence_parallel_region",
    "megatron.core.tensor_parallel:gather_from_sequence_parallel_region",
    "megatron.core.parallel_state:get_pipeline_model_parallel_group",
    "megatron.core.distributed:DistributedDataParallel.start_param_sync",
)
BRIDGE = ("megatron.bridge:AutoBridge.get_conversion_tasks", "megatron.bridge:AutoBridge.export_hf_weights")
