"""Run jobs on forked ranks, for the `peer` fixture of conftest.py.

Each line of input asks for one job. The reply is a line of JSON: the text of the first error, or null.
"""

import contextlib
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, which would take seconds on each rank
import torch.distributed as dist

SECONDS_FOR_A_JOB = 300


def run_rank(job, rank, world, folder):
    """Join the other ranks, run the job, and leave its result or its error in `folder`."""
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"], str(world)))
    os.chdir(folder)
    try:
        dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=world)
        torch.save(job(), folder / f"rank{rank}")
        dist.barrier()
    except BaseException:
        with contextlib.suppress(FileExistsError), (folder / "error").open("x") as file:
            file.write(f"Rank {rank}: {traceback.format_exc()}")
        raise


def launch(job, world, folder):
    """Run the job on `world` ranks until all end or one fails, and return the error, if any."""
    gc.freeze()  # DeepSpeed collects garbage often, which would copy every inherited page
    fork, deadline = multiprocessing.get_context("fork"), time.monotonic() + SECONDS_FOR_A_JOB
    ranks = [fork.Process(target=run_rank, args=(job, rank, world, folder)) for rank in range(world)]
    for process in ranks:
        process.start()
    while None in (codes := [p.exitcode for p in ranks]) and not any(codes) and time.monotonic() < deadline:
        multiprocessing.connection.wait([p.sentinel for p, code in zip(ranks, codes, strict=True) if code is None], 1)
    for process in ranks:
        process.kill()
        process.join()
    if (folder / "error").exists():
        return (folder / "error").read_text()
    return None if codes == [0] * world else f"The ranks died or ran out of time. Their exit codes: {codes}"


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the frameworks print goes to the log
    for line in sys.stdin:
        name, arguments, options, world, folder = json.loads(line)
        job = partial(pkgutil.resolve_name(name), *arguments, **options)  # imported here, once for all ranks
        print(json.dumps(launch(job, world, Path(folder))), file=replies, flush=True)
