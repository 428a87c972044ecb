"""For the stock arms of `verl_step.py`, through `model.external_lib`: they get our lighter loop in verl's vLLM server.

On a model of few layers verl's own loop would set their pace, whereas the GPU would on a whole model.
"""

from verl.workers.rollout.replica import RolloutReplicaRegistry


def _replica():
    from nvfp4_plugins.learners.verl.vllm_server import Replica

    return Replica


RolloutReplicaRegistry.register("vllm", _replica)
