"""Fuzz every parser and reader with atheris: `make fuzz`. The only acceptable failure is a CkptlabError.

An input picks a checkpoint of the corpus and one of its files, and edits that file outside its tensor data;
or it spells a pickle of its own, in which stretches repeat.
`python tests/fuzz.py build/fuzz/crash-...` runs one input again.
"""

import contextlib
import io
import itertools
import pickletools
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptlab"]):
    from ckptlab import CkptlabError
    from ckptlab.analysis import frames
    from ckptlab.formats import detect
    from ckptlab.storage.containers import paddle_dump, paddle_program, paddle_save, paddle_variables, sniffing
    from ckptlab.storage.containers.plain import plain
    from ckptlab.storage.containers.screening import screen
    from ckptlab.storage.containers.unpickling import unpickle
    from ckptlab.storage.folders import locate
    from ckptlab.view.expressions import stored
    from ckptlab.view.lowering import read_plan

from cases import CASES

MOST_ELEMENTS = 10**6
MOST_FILES = 8  # of a checkpoint; a universal one has a hundred that are alike
TOKENS = [b"\xff\xff\xff\x7f", b"\xff" * 4, b"\0" * 4, b"N", b")", b"]", b"}", b"\x88", b"K\0", b"J\xff\xff\xff\xff"]
CALLED = [b"builtins\ntuple", b"builtins\nfrozenset", b"builtins\ngetattr", b"torch\nSize", b"some\nClass"]
WORDS = [opcode.code.encode("latin1") for opcode in pickletools.opcodes] + TOKENS + [b"c%s\n" % one for one in CALLED]
WORDS += [b"q\0", b"h\0", b"q\1", b"h\1", b"Ns", b"\x85R", b"2\x86", b"\x8c\1a", b"\x95\3" + bytes(7)]


def spelt(source):
    stretches = []
    while source.remaining_bytes():
        words = [source.PickValueInList(WORDS) for _ in range(source.ConsumeIntInRange(0, 5))]
        noise = source.ConsumeBytes(source.PickValueInList([0, 0, 0, 1, 4]))
        stretches.append((b"".join(words) + noise) * source.PickValueInList([1] * 20 + [2, 3, 40, 150, 3000]))
    return b"".join(stretches) + b"."


def opcodes(pickled):
    """As Python's own disassembler reads them, without those that screening drops or adds."""
    return [(op.name, repr(arg)) for op, arg, _ in pickletools.genops(pickled) if op.name not in ("FRAME", "BINPERSID")]


def load_spelt(data):
    with contextlib.suppress(CkptlabError):
        plain(unpickle(io.BytesIO(data), "spelt", persistent=lambda key: key))
        with contextlib.suppress(ValueError):  # the disassembler takes fewer spellings of numbers and text
            assert opcodes(screen(io.BytesIO(data)).stream) == opcodes(data)


def header_offsets(case):
    """Each file that was read, with the offsets in it that hold no tensor data."""
    index = detect.read(case.path, hints=case.hints)
    data = {entry.file: set() for entry in index.files if entry.role != "other" and entry.file.size}
    for record in index.records:
        with record.file.open() as handle:
            if (start := record.locate(handle)) is not None:
                data[record.file].update(range(start, start + record.nbytes))
    files = list(data)[:: -(-len(data) // MOST_FILES)]
    return [(Path(file.path), [at for at in range(file.size) if at not in data[file]]) for file in files]


def edited(original, offsets, source):
    data = bytearray(original)
    for _ in range(source.ConsumeIntInRange(1, 4)):
        at = offsets[source.ConsumeIntInRange(0, len(offsets) - 1)]
        new = (
            source.PickValueInList(TOKENS)
            if source.ConsumeBool()
            else source.ConsumeBytes(source.ConsumeIntInRange(1, 4))
        )
        data[at : at + len(new)] = new
    return data[: source.ConsumeIntInRange(0, len(data))] if source.ConsumeIntInRange(0, 31) == 31 else data


def parse_alone(path):
    """Far quicker than opening the checkpoint, so most inputs go here."""
    file = locate(path)[1]
    for parse in (sniffing.load, paddle_save.load, paddle_variables.load, paddle_program.load, paddle_dump.load):
        with contextlib.suppress(CkptlabError):
            plain(parse(file))


def exercise(case):
    index = detect.read(case.path, hints=case.hints)
    table = index.table
    frames.ranks(table, index.coordinates), frames.files(index), frames.tensors(index)
    for tensor, info in itertools.islice(enumerate(table.tensors), 0, None, 7):
        if not index.faults and info.numel < MOST_ELEMENTS:
            read_plan(stored(index, tensor)).read()


def main():
    warnings.simplefilter("ignore")
    scratch = Path(tempfile.gettempdir(), "ckptlab-fuzz")  # libFuzzer exits without cleaning up, so runs share one
    shutil.rmtree(scratch, ignore_errors=True)
    copies = [case.copy(scratch) for case in CASES]
    targets = [(case, *target) for case in copies for target in header_offsets(case) if target[1]]

    def one_input(data):
        source = atheris.FuzzedDataProvider(data)
        if source.ConsumeIntInRange(0, 3) == 3:
            load_spelt(spelt(source))
            return
        case, path, offsets = targets[source.ConsumeIntInRange(0, len(targets) - 1)]
        original = path.read_bytes()
        path.write_bytes(edited(original, offsets, source))
        try:
            with contextlib.suppress(CkptlabError):
                exercise(case) if source.ConsumeIntInRange(0, 15) == 15 else parse_alone(path)
        except Exception as error:
            error.add_note(f"after editing {path}")
            raise
        path.write_bytes(original)

    atheris.Setup([sys.argv[0], "-len_control=0", "-max_len=64", *sys.argv[1:]], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
