"""The real torchtitan checkpoints of inputs/torchtitan.tar.xz, and what a user has to say of each."""

import tarfile
from pathlib import Path

ROUTED = {"num_experts_per_tok": 2}
CONFIGS = {
    "llama": {"num_attention_heads": 4},
    "qwen3": {},
    "qwen3_moe": ROUTED,
    "deepseek_v3": ROUTED | {"model_type": "deepseek_v3"},
    "gpt_oss": ROUTED,
}
OTHER_RELEASES = [f"{release}-{kind}" for release in ("0.2.2", "0.4.0") for kind in CONFIGS if kind != "qwen3"]


def unpacked(folder):
    with tarfile.open(Path(__file__).parent / "inputs/torchtitan.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def config_of(name):
    return CONFIGS[name.partition("-")[2]]
