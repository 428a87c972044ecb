"""The processes of each GPU suite. What computes nothing on the GPU, such as a refusal, is left to the CPU suites."""

import dataclasses
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclasses.dataclass
class Job:
    """The sizes only decide what starts when: `seconds` on a busy machine, and the peaks of `ram` and `gpu` in GiB."""

    tests: list[str]
    """pytest's arguments."""
    seconds: int = 70
    ram: float = 3
    gpu: float = 1.5
    uses_ray: bool = False
    environment: str | None = None
    """The one that it needs where there are no packs, if not verl's."""
    program: list[str] | None = None
    """Runs in place of pytest."""
    must_print: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        shown = [part.removeprefix("tests/") for part in self.program or self.tests if not part.startswith("--")]
        return " ".join(shown).replace("test_", "").replace(".py", "")[:84]


def pytest(path: str, selection: str = "", **sizes) -> Job:
    return Job([f"tests/{path}", *(["-k", selection] if selection else [])], **sizes)


def training(path: str, selection: str = "", **sizes) -> Job:
    return pytest(path, selection, **{"seconds": 330, "ram": 13, "gpu": 5, "uses_ray": True, **sizes})


KERNELS = sorted(path.name for path in (ROOT / "tests" / "kernels").glob("test_*.py"))
# A process compiles one kernel at a time, so the files that compile most are divided. The shortest share a process.
DIVIDED = ("test_attention.py", "test_experts.py", "test_fused.py")
SHORT = ("test_checksum.py", "test_draw.py", "test_kv_cache.py", "test_truncation.py")
KERNEL_SECONDS = {"test_native.py": 175, "test_delta_net.py": 150, "test_quantizer.py": 80}
# Qwen3-MoE runs in nearly every other job, and Mixtral has no operation that it lacks. verl cannot load Granite.
STRICT_FAMILIES = ("qwen2_moe", "olmoe", "glm4_moe")
# One process can hold one engine that sleeps, and a closed engine keeps memory. So each of these gets its own.
VLLM_ENGINE = [
    *(f"strict_gap and {family}" for family in STRICT_FAMILIES),
    *(f"own_models_hold and {family}" for family in ("qwen3_moe", "qwen2_moe", "glm4_moe")),
    "half_the_bytes and glm4_moe",
    *(f"synced_engine and {alignment}" for alignment in ("strict", "experts")),
    "under_torch_compile",
]
VLLM_FAMILIES = [
    ("families", "only_the_latent and deepseek_v3"),
    ("families", "frees_the_blocks and bf16"),
    ("families", "released_widths and glm4_moe_lite"),
    ("families", "released_widths and gpt_oss"),
    ("delta_net", "chunked_prefill and qwen3_5_moe"),
    ("delta_net", "widths_of_qwen3_5"),
    ("delta_net_drafts", "ngrams"),
]
ATTENTION = ["packed and bf16", "packed and int8", "not packed"]
VLLM_SPECULATION = ["50_000 and ngram", "50_000 and not ngram", "distribution", "greedy and qwen3", "process"]
VLLM_RANKS = ["running_sum", "as_more_ranks", "drafts"]
VLLM_MTP = ["asynchronous", "follow_updates and glm4_moe and not lite", "follow_updates and deepseek_v3"]
VLLM_EXPORT = ["strict_serves", "own_model_gives", "samples_from_the_modelopt_form"]
VLLM_COMMANDS = ["test_serve", "doctor", *(f"diagnose and {case}" for case in ("strict", "planted", "bf16"))]
SGLANG = [
    ("engine", "strict_gap_is"),
    ("engine", "half_the_bytes"),
    ("engine", "busy"),
    ("export", "strict_gap"),
    ("speculation", "not refused"),
    ("windows", "bf16"),
    ("commands", "diagnose and strict"),
]

SUITES = {
    "gpu": [
        *(
            pytest(f"kernels/{name}", seconds=KERNEL_SECONDS.get(name, 45), gpu=3)
            for name in KERNELS
            if name not in DIVIDED + SHORT
        ),
        Job([f"tests/kernels/{name}" for name in SHORT], seconds=50, gpu=5),
        *(pytest("kernels/test_fused.py", f"wide and {name}", seconds=90, gpu=10) for name in ("glm4", "not glm4")),
        *(pytest("kernels/test_fused.py", selection, seconds=90) for selection in ("residual", "tiny")),
        *(pytest("kernels/test_attention.py", selection, seconds=80, gpu=5) for selection in ATTENTION),
        pytest("kernels/test_experts.py", "not beyond and not gradients", seconds=150, gpu=4),
        pytest("kernels/test_experts.py", "gradients", seconds=60, gpu=4),
        pytest("kernels/test_experts.py", "beyond", seconds=55, gpu=22),
        pytest("core/test_ranks.py", seconds=130),
        pytest("core/test_exchange.py", "not bytes and not strict_model", seconds=90),
    ],
    "gpu-vllm": [
        pytest("gpu/test_strict_at_scale.py::test_100_000_sampled_tokens[strict]", seconds=125, ram=5, gpu=29),
        pytest("gpu/test_strict_at_scale.py", "8_bit_cache", seconds=75, ram=5, gpu=16),
        pytest("gpu/test_strict_at_scale.py::test_100_000_sampled_tokens[glm]", seconds=230, ram=5, gpu=29),
        pytest("gpu/test_diagnose_at_scale.py", seconds=210, ram=11, gpu=15),
        pytest("gpu/test_truncation_at_scale.py", seconds=55, ram=4, gpu=10),
        *(pytest(f"vllm/test_{name}.py", selection, seconds=60, gpu=5) for name, selection in VLLM_FAMILIES),
        *(pytest("vllm/test_engine.py", selection) for selection in VLLM_ENGINE),
        *(pytest("vllm/test_export.py", selection) for selection in VLLM_EXPORT),
        *(
            pytest("vllm/test_commands.py", selection, seconds=100, ram=5, gpu=3)
            for selection in VLLM_COMMANDS
        ),
        *(pytest("vllm/test_speculation.py", selection, ram=4, gpu=5) for selection in VLLM_SPECULATION),
        *(pytest("vllm/test_mtp.py", selection, seconds=140, ram=4, gpu=3) for selection in VLLM_MTP),
        pytest("vllm/test_async_engine.py", seconds=100, ram=5, gpu=3),
        pytest("vllm/test_patched.py", "with_the_patch", seconds=100, ram=4),
    ],
    "gpu-verl": [
        training("gpu/test_verl.py", selection, seconds=360, ram=17, gpu=24)
        for selection in ("with_fsdp2", "with_fsdp1", "experts_alignment")
    ],
    "gpu-sglang": [
        training("sglang/test_training.py", "with_no_gap", environment="sglang"),
        *(
            pytest(f"sglang/test_{name}.py", selection, seconds=120, ram=6, gpu=2, environment="sglang")
            for name, selection in SGLANG
        ),
    ],
    "gpu-openrlhf": [training("gpu/test_openrlhf.py", ram=12, gpu=10, environment="openrlhf")],
    "gpu-megatron": [
        training("megatron/test_training.py", seconds=400, ram=16, gpu=20, environment="megatron"),
        pytest("megatron/test_strict.py", "one_rank", seconds=65, ram=4, environment="megatron"),
        pytest("megatron/test_layer.py", "not two_ranks", seconds=50, environment="megatron-latest"),
        pytest("megatron/test_layer.py", "two_ranks", seconds=65, ram=6, gpu=3, environment="megatron-latest"),
        pytest("megatron/test_engine.py", "one_rank", seconds=120, ram=4, environment="megatron"),
        pytest("megatron/test_engine.py", "two_ranks", seconds=120, ram=8, gpu=3, environment="megatron"),
    ],
    "gpu-nccl": [
        pytest("megatron/test_strict.py", "two_ranks", seconds=75, ram=8, gpu=4, environment="megatron"),
        pytest("nccl/test_fsdp.py", seconds=125, ram=5, gpu=3),
        *(pytest("nccl/test_vllm.py", way, seconds=125, ram=7, gpu=4) for way in VLLM_RANKS),
        pytest("nccl/test_vllm_data_parallel.py", seconds=150, ram=10, gpu=4),
        *(
            pytest("nccl/test_sglang.py", ranks, seconds=130, ram=8, gpu=4, environment="sglang")
            for ranks in ("tp_2", "dp_2")
        ),
        pytest("nccl/test_broadcast.py", seconds=130, ram=8, gpu=4, environment="openrlhf"),
    ],
    "quickstart": [
        Job(
            [], seconds=400, ram=12, gpu=4, uses_ray=True, program=["recipes/quickstart.sh"],
            must_print=(r"gap +at most 0 nats", r"(0\.[5-9]\d|1\.00) at last"),
        )
    ],
}  # fmt: skip
