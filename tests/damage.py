"""Seeded ways to damage a copy of a checkpoint, and what a check and a rescue must then say."""

import contextlib
import os
import random
from pathlib import Path

import numpy as np

import ckptlab
from ckptlab.analysis.checks.floats import LAYOUTS
from ckptlab.analysis.checks.pieces import each_piece
from ckptlab.view.expressions import stored
from ckptlab.view.lowering import read_plan

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
OF_FILES = {
    "missing": lambda data, rng: None,
    "empty": lambda data, rng: b"",
    "cut": lambda data, rng: data[: rng.randrange(1, max(2, len(data.rstrip()) - 1))],
    "lfs": lambda data, rng: LFS,
}


@contextlib.contextmanager
def replaced(path, data):
    """None takes the file away."""
    before, stat = path.read_bytes(), path.stat()
    path.unlink() if data is None else path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(before)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def contents(ck):
    """The shape and bytes of every name and state."""
    index, table = ck._index, ck._index.table
    return {
        (name, state): (table.tensors[t].shape, read_plan(stored(index, t)).read().tobytes())
        for name, states in table.by_name.items()
        for state, t in states.items()
        if state != "unnamed"
    }


def element(ck, rng, wanted=lambda piece: True):
    """A float piece that lies plainly in its file, and the byte at which one of its runs starts."""
    pieces = list(each_piece(ck._index, ck._index.table.pieces()))
    rng.shuffle(pieces)
    for piece in (piece for piece in pieces if piece.info.dtype in LAYOUTS and wanted(piece)):
        move = rng.choice(piece.own().copies)
        with piece.file.open() as handle:
            if (start := move.record.locate(handle)) is not None:
                return piece, start + move.source * piece.info.itemsize
    return None, None


def with_bits(piece, at, change):
    """The piece's file, with `change` applied to the bits of one element."""
    data, layout = bytearray(Path(piece.file.path).read_bytes()), LAYOUTS[piece.info.dtype]
    bits = np.frombuffer(data, f"u{layout.size}", 1, at)
    bits[0] = change(int(bits[0]), layout)
    return bytes(data)


def verdicts(findings):
    return {(row.severity, row.code) for row in findings.itertuples() if row.severity != "info"}


def naming(findings, path, severities=("error", "warning")):
    rows = findings[findings["severity"].isin(severities)]
    return rows[(rows["file"] == str(path)) | rows["message"].str.contains(str(path), regex=False)]


def file_trials(case, per_kind):
    """Damage whole files. Yields a complaint wherever a check or a rescue falls short."""
    ck, rng = case.open(), random.Random(case.name)
    clean = contents(ck)
    holders = {record.file for record in ck._index.records}
    files = [entry.file for entry in ck._index.files if entry.role != "other" and entry.file.size]
    for kind, change in OF_FILES.items():
        for file in rng.sample(files, min(per_kind, len(files))):
            path = Path(file.path)
            with replaced(path, change(path.read_bytes(), rng)):
                if complaint := _judge(case, path, clean, file in holders, kind) or _judge_rescue(case, clean):
                    yield f"{kind} {path.name}: {complaint}"


def _judge(case, path, clean, holds_pieces, kind):
    try:
        findings = ckptlab.check(case.path, hints=case.hints)
    except ckptlab.CkptlabError as error:
        return None if kind == "missing" and path == case.path else f"raised {error}"
    if len(naming(findings, path)):
        return None
    if kind == "missing" and _is_accounted_for(findings, path):
        return None
    if errors := list(findings["message"][findings["severity"] == "error"]):
        return f"unnamed: {errors[0]}"
    if holds_pieces or contents(case.open()) != clean:
        return "unseen"
    return None


def _is_accounted_for(findings, path):
    """An optional file is only remarked on. Nothing records the name of a folder's only file, or of some layers'."""
    emptied = findings[(findings["code"] == "unreadable") & (findings["file"] == str(path.parent))]
    a_layer = path.name.startswith("layer_") and len(naming(findings, path.with_name("layer_*-model_states.pt")))
    return len(naming(findings, path, ["info"])) or len(emptied) or a_layer


def _judge_rescue(case, clean):
    try:
        survivors = contents(ck := case.open(rescue=True))
    except ckptlab.CkptlabError:
        return None
    wrong = [key for key, value in survivors.items() if clean.get(key) != value]
    if wrong:  # a replica that had drifted is the only excuse, and it must be listed
        findings = ck.lost[ck.lost["outcome"] == "from a replica"]
        listed = set(zip(findings["name"], findings["state"], strict=True))
        wrong = [key for key in wrong if not (key in listed and "drift" in case.name)]
    return f"rescued wrongly: {wrong[:2]}" if wrong else None


def value_trials(case):
    """Damage single elements, for the deep check."""
    ck, rng = case.open(), random.Random(case.name)
    table, buffers = ck._index.table, ck._index.training.buffers
    trials = {
        "not-finite": (lambda p: p.info.name not in buffers, lambda _, f: rng.choice([f.sign - 1, f.first_special])),
        "negative-moment": (lambda p: p.info.state == "exp_avg_sq", lambda bits, f: bits | f.sign | 1),
        "replicas-differ": (lambda p: p.role == 1, lambda bits, f: bits ^ 1),
        "weight-not-master": (
            lambda p: p.info.state == "weight" and not p.role and "master" in table.by_name[p.info.name],
            lambda bits, f: bits ^ 64,
        ),
        "bad-checksum": (lambda p: p.file.head(2) == b"PK", lambda bits, f: bits ^ 1),
    }
    for code, (wanted, change) in trials.items():
        piece, at = element(ck, rng, wanted)
        if piece:
            with replaced(Path(piece.file.path), with_bits(piece, at, change)):
                findings = ckptlab.check(case.path, True, hints=case.hints, progress=False)
            rows = findings[(findings["code"] == code) & (findings["file"] == piece.file.path)]
            if not (len(rows) if code == "bad-checksum" else piece.info.name in set(rows["name"])):
                yield f"{code} in {piece.file.name}, {piece}: found {sorted(set(findings['code']))}"
