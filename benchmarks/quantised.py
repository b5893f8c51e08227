"""Race decoding and writing FP8 against a cast from fp32, whose bf16 output is the same as the decoder's."""

import tempfile
from pathlib import Path

from harness import CKPTLAB, arguments, machine, measure, race, require_same_tensors, show, synthetic_zero


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--size", default="300m")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        shards = synthetic_zero(Path(scratch, "shards"), "--stage", 3, "--size", args.size)
        fp8, fp32, cast, decoded, coded = (Path(scratch, name) for name in ("fp8", "fp32", "cast", "decoded", "coded"))

        def merge(source: Path, out: Path, *flags: str) -> list[object]:
            return [*CKPTLAB, "merge", source, out, "--device", "cpu", "--no-sync", *flags]

        measure(merge(shards, fp8, "--dtype", "bf16", "--quantize", "fp8"))
        measure(merge(fp8, fp32, "--dtype", "fp32", "--dequantize"))
        contenders = {
            "cast": (merge(fp32, cast, "--dtype", "bf16"), cast),
            "dequantize": (merge(fp8, decoded, "--dequantize"), decoded),
            "quantize": (merge(fp32, coded, "--dtype", "bf16", "--quantize", "fp8"), coded),
        }
        show(f"{args.size} parameters", race(contenders, args.rounds), ours="cast")
        require_same_tensors(decoded, cast)


if __name__ == "__main__":
    main()
