"""On an S3 server at 127.0.0.1 (`make s3-server`): count what opening fetches, and race a merge against a download."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import CKPTLAB, HERE, arguments, machine, measure, race, require_same_tensors, show, synthetic_zero

sys.path.insert(0, str(HERE.parent / "tests"))
import s3_server

RANKS = 4
OPEN = "import json, sys, ckptlab; ckptlab.open(sys.argv[1], storage_options=json.loads(sys.argv[2])).tensors"
S3FS = "import json, sys, s3fs; s3fs.S3FileSystem(**json.loads(sys.argv[1])).{}(*sys.argv[2:], recursive=True)"


def count_opening(url: str, port: int, source: Path) -> None:
    with s3_server.proxy(port) as proxy:
        subprocess.run([sys.executable, "-c", OPEN, url, json.dumps(proxy.options)], check=True)
    reads = Counter(request.key for request in proxy.requests if not request.is_listing)
    listings, fetched = len(proxy.requests) - reads.total(), sum(request.nbytes for request in proxy.requests)
    size = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    print(f"Opening: {listings} listing, {reads.total()} reads of {len(reads)} files, ", end="")
    print(f"at most {max(reads.values())} of one; {fetched:,} bytes, {fetched / size:.3%} of the checkpoint")


def run(stage: int, size: str, rounds: int, port: int, scratch: Path) -> None:
    options, url = s3_server.options(port), f"s3://{s3_server.BUCKET}/zero{stage}"
    put, get = ([sys.executable, "-c", S3FS.format(verb), json.dumps(options)] for verb in ("put", "get"))
    source = synthetic_zero(scratch / "source", "--stage", stage, "--dp", RANKS, "--size", size)
    local, out, needed = scratch / "local", scratch / "out", scratch / "needed"
    measure([*CKPTLAB, "merge", source, local, "--no-sync"])
    needed.mkdir()  # the bytes that a merge needs, as an object for each rank
    measure(["split", "-n", RANKS, local / "model.safetensors", f"{needed}/"])
    measure([*put, source, f"{url}/source"])
    measure([*put, needed, f"{url}/needed"])

    print(f"\nZeRO-{stage}, {size} parameters, {RANKS} ranks")
    count_opening(f"{url}/source", port, source)
    flags = [f"--storage-option={key}={json.dumps(value)}" for key, value in options.items()]
    merge = [*CKPTLAB, "merge", "--no-sync", *flags, f"{url}/source"]
    contenders = {"ckptlab": ([*merge, out], out), "s3fs get": ([*get, f"{url}/needed", needed], needed)}
    show("Merging from S3 to the disk", race(contenders, rounds), ours="s3fs get")
    require_same_tensors(out, local)
    singles = {
        "to S3": [f"{url}/merged"],
        "to bf16 on the disk": [out, "--overwrite", "--dtype", "bf16"],
        "to bf16 on S3": [f"{url}/bf16", "--dtype", "bf16"],
    }
    for title, rest in singles.items():
        seconds, megabytes = measure([*merge, *rest])
        print(f"From S3 {title}, once: {seconds:.2f} s, {megabytes:.0f} MB")
    for folder in (source, local, out, needed):
        shutil.rmtree(folder)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--size", default="300m")
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3], help="of ZeRO")
    args = parser.parse_args()
    print(machine())
    for stage in args.stages:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch, s3_server.serving(Path(scratch)) as port:
            run(stage, args.size, args.rounds, port, Path(scratch))


if __name__ == "__main__":
    main()
