"""Race `ckptlab reshape` against ds_to_universal and `cp -r`, and time a large preview. Nobody syncs."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import CKPTLAB, arguments, machine, race, show, synthetic_zero

PREVIEW = (
    "import sys, time, ckptlab, pandas; ck = ckptlab.open(sys.argv[1]); start = time.perf_counter();"
    "plan = ck.reshape(dp=768); plan.ranks; plan.transfers; print(f'{time.perf_counter() - start:.2f} s')"
)


def main() -> None:
    args = arguments(__doc__).parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        source, out = synthetic_zero(Path(scratch, "source"), "--stage", 3), Path(scratch, "out")
        folders = ["--input_folder", source / (source / "latest").read_text(), "--output_folder", out / "universal"]
        peer = [args.peer_python, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state", *folders]
        ours = [*CKPTLAB, "reshape", source, out, "--no-sync"]
        contenders = {
            "ckptlab": ([*ours, "--format", "universal"], out),
            "ds_to_universal": (peer, out),
            "ckptlab, native, dp 4 to 3": ([*ours, "--dp", 3], out),
            "cp -r of the source": (["cp", "-r", "--reflink=never", source, out], out),
        }
        show("ZeRO-3 to universal, 300m parameters, 4 ranks", race(contenders, args.rounds))
        hollow = synthetic_zero(Path(scratch, "hollow"), "--stage", 3, "--dp", 1024, "--size", "70b", "--hollow")
        print("\nPreview of 70B parameters from 1,024 ranks to 768, with ranks and transfers, once open:", flush=True)
        subprocess.run([sys.executable, "-c", PREVIEW, hollow], check=True)


if __name__ == "__main__":
    main()
