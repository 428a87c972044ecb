"""What tests run inside vLLM's workers, which must be able to import it."""

from nvfp4_plugins.samplers.weights import expert_stores


def receive(worker, tensors):
    """Returns the experts that this rank holds."""
    from nvfp4_plugins.samplers.vllm.sync import receiver_of

    receiver_of(worker).receive(tensors)
    receiver_of(worker).finish()
    return list(expert_stores(worker.get_model())[0].held)
