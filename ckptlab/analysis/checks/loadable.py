"""Damage that leaves the tensor files well formed: a model that no loader would take, or a tokenizer that is cut."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptlab.basics.findings import Finding
from ckptlab.basics.units import plural, some
from ckptlab.core.index import CheckpointIndex
from ckptlab.errors import DamagedError, unless_unreadable
from ckptlab.models.config_checks import contradiction, ungathered_names
from ckptlab.models.quantised import damage
from ckptlab.storage.containers import protobuf, sniffing
from ckptlab.storage.files import MAX_TEXT_BYTES, File
from ckptlab.view.view import View

TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|vocab\.txt"
)
QUICK_BYTES = 2**20  # of a larger tokenizer, only the deep check reads more than the ends
END_BYTES = 64
FIRST_PIECE, TRAINER_SPEC = b"\n", 2  # how a SentencePiece model begins, and the field that follows its last piece


def model_findings(index: CheckpointIndex) -> Iterator[Finding]:
    """Yield what is wrong with the model's names and shapes. Damage that is known already would explain it."""
    if index.faults:
        return
    if not index.table.tensors:
        why = "PEFT saves none if the names do not match, as after torch.compile. " * (index.format == "peft")
        yield Finding("error", "no-tensors", f"{index.path} holds no tensors. {why}Use another save.")
    elif causes := damage(index):
        name, first = next(iter(causes.items()))
        message = f"{index.path} has {plural(len(causes), 'quantised weight')} that cannot be decoded: {first}."
        yield Finding("error", "bad-quantisation", f"{message} Copy the model again from its origin.", name)
    elif names := ungathered_names(View.of(index)):
        message = (
            f"{index.path} has {plural(len(names), 'empty or flattened weight')} ({some(names)}): one rank's part was "
            "saved, as happens inside FSDP or ZeRO-3. Use the sharded checkpoint of this step, or an earlier save."
        )
        yield Finding("error", "not-gathered", message, names[0])
    elif (index.format == "huggingface" or "trainer_state" in index.metadata) and (cause := contradiction(index)):
        message = f"{index.path} does not fit its config.json: {cause}. Restore the config and weights of one save."
        yield Finding("error" if index.format == "huggingface" else "warning", "not-as-configured", message)


def tokenizer_findings(index: CheckpointIndex, deep: bool) -> Iterator[Finding]:
    for file in (entry.file for entry in index.files if TOKENIZER.fullmatch(entry.file.name)):
        with unless_unreadable():
            if cause := _damage(file, MAX_TEXT_BYTES if deep else QUICK_BYTES):
                message = f"{file} {cause}, so the tokenizer will not load. Copy it from the base model."
                yield Finding("warning", "damaged-side-file", message, file=str(file))


def _damage(file: File, most_bytes: int) -> str | None:
    if not (head := file.head(END_BYTES)):
        return "is empty"
    if head.startswith(sniffing.LFS_POINTER):
        return "is a Git LFS pointer"
    is_whole, is_small = True, file.size <= most_bytes
    try:
        if file.name.endswith(".json") and is_small:
            file.json()
        elif file.name.endswith(".json"):
            with file.open() as handle:
                is_whole = handle.read(file.size - END_BYTES, END_BYTES).rstrip().endswith(b"}")
        elif file.name.endswith(".model") and head.startswith(FIRST_PIECE) and is_small:
            is_whole = TRAINER_SPEC in protobuf.Message(file.head(file.size))
    except (DamagedError, IndexError, ValueError):
        is_whole = False
    return None if is_whole else "is cut short or damaged"
