"""Real OpenRLHF with real vLLM on one GPU: CUDA IPC, sleep and CUDA graphs. It takes minutes."""

from openrlhf_runs import train, write_task


def test_strict_with_zero3_colocated(tmp_path):
    write_task(tmp_path, 3)
    run = train(tmp_path, "--ds.zero_stage 3 --train.colocate_all --vllm.enable_sleep --rollout.temperature 0.7")
    assert run.code == 0, run.output
    run.assert_trained(3)
    assert set(run.series("nvfp4/logprob_gap_max")) == {0} and run.series("nvfp4/ratio_passes") == [1] * 3
