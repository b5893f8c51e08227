"""Run the device tests, and then race each job that has arithmetic on a GPU against the same job on the CPU.

Each contender is a whole process, so the GPU's times include CUDA's start. Memory is the host's.
The outputs must be equal.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import CKPTLAB, HERE, arguments, machine, measure, race, synthetic_zero

NAME_THE_GPU = """
import sys, torch
device = torch.zeros(1, device=sys.argv[1]).device
print(torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU", "with torch", torch.__version__)
"""
OPENING = """
import os, sys, tempfile, warnings, ckptlab
warnings.filterwarnings("error", "The job goes on with the CPU")
inputs, out, device = sys.argv[1:]
names = "source", "adapter", "base", "fp8", "tuned-1", "tuned-2"
source, adapter, base, fp8, *tuned = (f"{inputs}/{name}" for name in names)
ck, job = ckptlab.open(source), {"device": device, "progress": False}
"""
JOBS = {
    "start-up": "import torch; torch.zeros(1, device=device)",
    "cast": "ck.merge(out, 'bf16', sync=False, **job)",
    "average": "ckptlab.average([ck] * 4, out, dtype='bf16', sync=False, **job)",
    "fold": "ckptlab.open(adapter).merge(out, 'bf16', lora='fold', base=ck, sync=False, **job)",
    "quantize": "ckptlab.open(base).merge(out, quantize='fp8', sync=False, **job)",
    "dequantize": "ckptlab.open(fp8).merge(out, dequantize=True, sync=False, **job)",
    "linear": "ckptlab.combine(tuned, out, 'linear', weights=[0.6, 0.4], sync=False, **job)",
    "slerp": "ckptlab.combine(tuned, out, 'slerp', t=0.3, sync=False, **job)",
    "task_arithmetic": "ckptlab.combine(tuned, out, 'task_arithmetic', base=base, sync=False, **job)",
    "ties": "ckptlab.combine(tuned, out, 'ties', base=base, density=0.5, sync=False, **job)",
    "dare_linear": "ckptlab.combine(tuned, out, 'dare_linear', base=base, density=0.5, sync=False, **job)",
    "dare_ties": "ckptlab.combine(tuned, out, 'dare_ties', base=base, density=0.5, sync=False, **job)",
    "stats": "ck.stats(**job)",
    "diff": "ckptlab.diff(ck, ck.state_dict('exp_avg'), **job)",
    "history": "os.environ['XDG_CACHE_HOME'] = tempfile.mkdtemp(dir=inputs); ckptlab.open_run(source).history(**job)",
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


def make_inputs(scratch: Path, size: str) -> None:
    synthetic_zero(scratch / "source", "--stage", 3, "--size", size)
    measure([sys.executable, "-c", MAKE_ADAPTER, scratch / "source", scratch / "adapter"])
    measure([sys.executable, HERE / "synthetic_tunes.py", scratch, "--size", size])
    measure([*CKPTLAB, "merge", scratch / "base", scratch / "fp8", "--format=hf", "--quantize=fp8", "--device=cpu"])


def row(name: str, gpu: str, scratch: Path, rounds: int) -> str:
    devices = {"gpu": gpu, "cpu": "cpu"}
    program, outs = [sys.executable, "-c", OPENING + JOBS[name], scratch], [scratch / side for side in devices]
    contenders = {side: ([*program, scratch / side, device], scratch / side) for side, device in devices.items()}
    on_gpu, on_cpu = race(contenders, rounds).values()
    verdict = ""
    if outs[0].exists():
        compared = subprocess.run([sys.executable, HERE / "same_tensors.py", *outs], capture_output=True, text=True)
        verdict = f"NO: {compared.stderr.strip()[-200:]}" if compared.returncode else "yes"
    figures = on_gpu.seconds, on_cpu.seconds, on_cpu.seconds / on_gpu.seconds, on_gpu.megabytes, on_cpu.megabytes
    return "{:16}{:9.2f}{:9.2f}{:10.2f}{:9.0f}{:9.0f}  {}".format(name, *figures, verdict)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--size", default="1b")
    parser.add_argument("--gpu", default="cuda", help="such as cuda:1; or cpu, to try this script without a GPU")
    parser.add_argument("--no-tests", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    if subprocess.run([sys.executable, "-c", NAME_THE_GPU, args.gpu], stderr=subprocess.DEVNULL).returncode:
        sys.exit(f"torch cannot use the device {args.gpu}. It needs a GPU, and a build of torch with CUDA.")
    print(machine(), flush=True)
    tests = [sys.executable, "-m", "pytest", "--quiet", "tests/engine/test_devices.py"]
    if not args.no_tests and subprocess.run(tests, cwd=HERE.parent).returncode:
        sys.exit("The device tests failed, so nothing is timed.")
    rows = []
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        make_inputs(Path(scratch), args.size)
        print(f"\n{args.size + ' parameters':16}    GPU s    CPU s  speed-up   GPU MB   CPU MB  same bytes")
        for name in args.jobs or JOBS:
            rows.append(row(name, args.gpu, Path(scratch), args.rounds))
            print(rows[-1], flush=True)
    if any("NO: " in line for line in rows):
        sys.exit("The GPU's output differs from the CPU's.")


if __name__ == "__main__":
    main()
