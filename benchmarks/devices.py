"""Race each job that has arithmetic on a GPU against the same job on the CPU. It needs a GPU.

Each contender is a whole process, so the GPU's times include CUDA's start. The outputs must be equal.
"""

import sys
import tempfile
from pathlib import Path

from harness import arguments, machine, measure, race, require_same_tensors, show, synthetic_zero

OPENING = """
import sys, warnings, ckptlab
warnings.filterwarnings("error", "The job goes on with the CPU")
source, adapter, out, device = sys.argv[1:]
ck, job = ckptlab.open(source), {"device": device, "progress": False}
"""
JOBS = {
    "start-up": "import torch; torch.zeros(1, device=device)",
    "cast": "ck.merge(out, 'bf16', sync=False, **job)",
    "average": "ckptlab.average([ck] * 4, out, dtype='bf16', sync=False, **job)",
    "fold": "ckptlab.open(adapter).merge(out, 'bf16', lora='fold', base=ck, sync=False, **job)",
    "stats": "ck.stats(**job)",
    "diff": "ckptlab.diff(ck, ck.state_dict('exp_avg'), **job)",
}
MAKE_ADAPTER = """
import json, os, sys, ckptlab, torch
from safetensors.torch import save_file
factors, rank = {}, 64
for row in ckptlab.open(sys.argv[1]).tensors.query("state == 'master' and name.str.contains('_proj')").itertuples():
    module = "base_model.model." + row.name.removesuffix(".weight")
    factors[f"{module}.lora_A.weight"] = torch.randn(rank, row.shape[1]) / 50
    factors[f"{module}.lora_B.weight"] = torch.randn(row.shape[0], rank) / 50
os.mkdir(sys.argv[2])
save_file(factors, f"{sys.argv[2]}/adapter_model.safetensors")
with open(f"{sys.argv[2]}/adapter_config.json", "w") as file:
    json.dump({"peft_type": "LORA", "r": rank, "lora_alpha": 16}, file)
"""


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--size", default="1b")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        source, adapter = Path(scratch, "source"), Path(scratch, "adapter")
        synthetic_zero(source, "--stage", 3, "--size", args.size)
        measure([sys.executable, "-c", MAKE_ADAPTER, source, adapter])
        outs = {device: Path(scratch, device) for device in ("cuda", "cpu")}
        for name in args.jobs or JOBS:
            program = [sys.executable, "-c", OPENING + JOBS[name], source, adapter]
            contenders = {device: ([*program, out, device], out) for device, out in outs.items()}
            show(f"{name}, ZeRO-3, {args.size} parameters", race(contenders, args.rounds), ours="cuda")
            if outs["cuda"].exists():
                require_same_tensors(*outs.values())


if __name__ == "__main__":
    main()
