"""The test corpus, and ways to compare with its truth. torch is imported late, for `make test-newest`."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import ckptlab

CORPUS = Path(__file__).parent / "corpus"
HINT_NAMES = {
    "num_attention_heads": "heads",
    "original_vocab_size": "vocab_size",
    "tp_split_axis": "split_axis",
    "sharding_degree": "dp",
}


def load_file(path):
    import safetensors.torch

    return safetensors.torch.load_file(path)


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self):
        return self.folder.name

    @property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text())

    @property
    def path(self):
        return self.folder / self.facts["open"]

    @property
    def hints(self):
        hints = {HINT_NAMES.get(key, key): value for key, value in (self.facts.get("hints") or {}).items()}
        if "parameter_order" in hints:
            hints["optimizer_groups"] = [hints.pop("parameter_order")]
        return hints | ({"qkv_layout": "blocks"} if "qkv_layout" in hints else {})

    def open(self, path=None, **options):
        """`path` is that of a copy."""
        return ckptlab.open(path or self.path, **{"hints": self.hints} | options)

    def weights(self):
        return load_file(self.folder / "weights.safetensors")

    def moments(self):
        """By (name, state)."""
        path = self.folder / "optimizer.safetensors"
        return {tuple(key.split("::")): value for key, value in load_file(path).items()} if path.exists() else {}

    def copy(self, folder):
        """A copy that a test may damage."""
        return Case(Path(shutil.copytree(self.folder, folder / self.name)))

    def file(self, pattern):
        return sorted((self.folder / "checkpoint").rglob(pattern))[0]


def case(name):
    return Case(CORPUS / name)


CASES = [Case(path.parent) for path in sorted(CORPUS.glob("*/case.json"))]


def raw(tensor):
    import torch

    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1).view(torch.uint8)


def identical(a, b):
    """Bit for bit, so that NaN equals itself and 0 differs from -0."""
    return a.shape == b.shape and a.dtype == b.dtype and raw(a).equal(raw(b))


def assert_same(got, want):
    assert set(got) == set(want)
    assert [name for name in want if not identical(got[name], want[name])] == []


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fingerprint(folder):
    """Every path below `folder`, with each file's time and contents."""
    return {
        path: path.is_file() and (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).hexdigest())
        for path in Path(folder).rglob("*")
    }
