"""The batches on which the corpus's runs recorded a loss."""

import zlib

import torch


def fixed_batch(source):
    """Return the batch on which the run recorded its loss, and that loss."""
    config = source.facts["config"]
    if "probe_loss" in config:
        seeded = torch.Generator().manual_seed(999)
        batches = [torch.randint(config["vocab_size"], (2, 9), generator=seeded) for _ in range(4)]
        return torch.cat(batches), config["probe_loss"]
    spec, seeded = config["spec"], torch.Generator().manual_seed(zlib.crc32(repr(("check",)).encode()))
    tokens = torch.randint(spec["vocab"], (spec["micro_batch"], spec["seq"] + 1), generator=seeded)
    return tokens, source.facts["truth"]["check_loss"]
