"""The files that go with a model's weights, such as its tokenizer, chat templates, processors, code and licence.

No list of them could be complete. So every file of a model's folder comes along, unless it is of a kind to leave.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ckptlab.basics.units import format_bytes, some
from ckptlab.core.index import CheckpointIndex
from ckptlab.engine.segments import OutputFile
from ckptlab.errors import unless_unreadable
from ckptlab.formats.common import accounting
from ckptlab.formats.output import copy_of
from ckptlab.storage.files import MAX_TEXT_BYTES, File
from ckptlab.storage.folders import Folder

CONFIG, CHAT_TEMPLATES = "config.json", "additional_chat_templates"
VOCABULARY = re.compile(r"(tokenizer|tekken)\.json|vocab\.(json|txt)|[^/]+\.(model(\.v\w+)?|tiktoken|spm)")
TOKENIZER = re.compile(
    rf"{VOCABULARY.pattern}|(tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json|merges\.txt"
    rf"|(chat_template|{CHAT_TEMPLATES}/[^/]+)\.jinja"
)
# A loader looks for these by name, so they always come along, and they show that a folder is a model's.
LOADED = re.compile(rf"{TOKENIZER.pattern}|(generation|(pre|video_pre)?processor)_config\.json")
# Where verl, Megatron-Bridge and NeMo keep a model's files, and the folders of tensors that lie beside those.
NESTED = ("huggingface/config.json", "tokenizer/tokenizer_config.json", "context/nemo_tokenizer/tokenizer_config.json")
BESIDE_NESTED = ("dist_ckpt", "lora_adapter", "weights")

# These describe the source's own tensors or its training. Nobody would miss them, so they go unmentioned.
OF_THE_SOURCE = re.compile(
    r"((adapter|ds|fsdp)_config|trainer_state|params|metadata|rescue|ckptlab\w*|lora_train_meta|.*\.index(\.\w+)?)\.json"
    r"|latest.*|zero_to_\w+\.py|run_config\.yaml|.*\.(metadata|chk)|\.gitattributes"
)
HOLDS_A_SECRET = "may hold a secret"
KINDS_TO_LEAVE = {
    HOLDS_A_SECRET: r"(.*[_.-])?(token|secrets?|credentials?|passwords?|api_?keys?)([_.-].*)?|id_(rsa|ed25519).*"
    r"|.*\.(env|pem|key|p12)",
    "hidden": r"\..*",
    "a log or a result": r".*\.(log|out|err)(\.[0-9]+)?|.*tfevents.*|(.*[_.-])?(logs?|results?|metrics)([_.-].*)?"
    r"|runs|wandb|mlruns|tensorboard|tb|profiler?|eval.*",
    "for training": r".*\.(sh|sbatch|slurm|ipynb)|(pre)?train.*|(finetune|launch|run)([_.-].*)?|(.*[_.-])?args\..*"
    r"|(hparams|arguments|zero[0-3]|deepspeed)([_.-].*)?",
    "data": r".*\.(jsonl|csv|tsv|parquet|arrow|idx|zip|tar|t?gz|zst)|data(sets?)?",
    "documentation": r"readme.*|.*\.(png|jpe?g|gif|svg|webp|pdf|html|mp4)|assets|figures|images",
}
SECRET = re.compile(
    rb"\bhf_[A-Za-z0-9]{30}|\bAKIA[A-Z0-9]{16}|\bgh[pos]_[A-Za-z0-9]{30}|\bsk-[\w-]{30}|PRIVATE KEY-----"
    rb"|(?i:api_?key|secret\w*|password|(hub|hf|auth|access)_token)[\"']?\s*[:=]\s*[\"']?(?=[\w/+-]*[0-9])[\w/+-]{16}"
)
SEARCHED_BYTES = 2**20  # at the start of a file, for a secret
MOST_BYTES, MOST_FILES = 64 * 2**20, 100  # of a file or subfolder that no loader is known to want
RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)", re.MULTILINE)


class ServingFiles(NamedTuple):
    files: dict[str, File]  # by their paths in the output
    left: dict[str, str]  # each file or subfolder that stays behind, with the reason

    def copies(self, without: Collection[str] = ()) -> list[OutputFile]:
        return [copy_of(name, file) for name, file in self.files.items() if name not in without]

    @property
    def has_vocabulary(self) -> bool:
        return any(map(VOCABULARY.fullmatch, self.files))

    def left_behind(self, written: Iterable[OutputFile]) -> tuple[str, ...]:
        """List what stays behind and is not in the output by another way, with the reasons."""
        names = {file.name for file in written}
        return tuple(f"{name} ({reason})" for name, reason in self.left.items() if name not in names)

    def missing_code(self, config: Mapping[str, Any]) -> list[str]:
        """Return a warning if the model's config, or another, names code that is not among the files."""
        if not (absent := sorted(_named_code(self.files, config) - self.files.keys())):
            return []
        return [
            f"An auto_map names {some(absent)}, which the source lacks, so trust_remote_code will fail. Give the "
            "model that was tuned as `like`, or copy its code into the output."
        ]


def serving_files(sources: Iterable[CheckpointIndex]) -> ServingFiles:
    """Gather the files of several checkpoints. The first of each name wins, and two tokenizers never mix."""
    found = ServingFiles({}, {})
    for source in sources:
        for home in _homes(source):
            files, left = _sorted_out(home, source)
            has_tokenizer = found.has_vocabulary
            for name, file in files.items():
                if not (has_tokenizer and TOKENIZER.fullmatch(name)):
                    found.files.setdefault(name, file)
            found.left.update(left)
    return found


def _homes(index: CheckpointIndex) -> Iterator[Folder]:
    """Yield the folders of a checkpoint that are a model's, the nearest to its weights first."""
    for folder in index.folders:
        if any(name == CONFIG or LOADED.fullmatch(name) for name in folder.files):
            yield folder
        for root in (folder, *([folder.parent] if folder.name in BESIDE_NESTED else [])):
            for path in NESTED:
                with unless_unreadable():
                    if root.find(path):
                        yield _below(root, path.split("/")[:-1])


def _below(folder: Folder, names: list[str]) -> Folder:
    return _below(folder.folders[names[0]], names[1:]) if names else folder


def _sorted_out(home: Folder, index: CheckpointIndex) -> ServingFiles:
    """Part the contents of one folder into what comes along and what stays."""
    known = {*index.sources, *(one.file for one in index.unused)}  # the job's result names the unused ones already
    code = _named_code(home.files, index.metadata.get("config"))
    files, left = dict[str, File](), dict[str, str]()
    candidates = {name: file for name, file in home.files.items() if not OF_THE_SOURCE.fullmatch(name)}
    for name, child in home.folders.items():
        if accounting.ANOTHER_STEP.fullmatch(name) or any(path.startswith(f"{name}/") for path in NESTED):
            continue
        if reason := _kind_to_leave(name) or _unfit_folder(child):
            is_known = any(child.relative(file) for file in known)
            left |= {} if is_known else {f"{name}/": reason}
        else:
            candidates |= {f"{name}/{child.relative(file)}": file for file in child.walk()}
    for name, file in candidates.items():
        if name == CONFIG or name in code or (LOADED.fullmatch(name) and file.size <= MAX_TEXT_BYTES):
            files[name] = file
        elif file in known or accounting.TRAINER_STATE.fullmatch(name):
            continue
        elif reason := _kind_to_leave(name) or _unfit(file, home):
            left[name] = reason
        else:
            files[name] = file
    return ServingFiles(files, left)


def _kind_to_leave(path: str) -> str | None:
    for kind, names in KINDS_TO_LEAVE.items():
        if any(re.fullmatch(names, part, re.IGNORECASE) for part in path.split("/")):
            return kind
    return None


def _unfit(file: File, home: Folder) -> str | None:
    """Say why a file with a harmless name stays behind, if it does."""
    if file.size > MOST_BYTES:
        return f"has {format_bytes(file.size)}"
    if file.is_local and _leads_outside(file.path, home):
        return "links to elsewhere"
    if file.is_local and _has_changed(file):  # as a live run's files do
        return "is still being written"
    with unless_unreadable():
        if accounting.may_hold_weights(file):
            return "holds tensors"
        return HOLDS_A_SECRET if SECRET.search(file.head(SEARCHED_BYTES)) else None
    return "cannot be read"


def _unfit_folder(folder: Folder) -> str | None:
    with unless_unreadable():
        size = 0
        for count, file in enumerate(folder.walk(), 1):
            if accounting.may_hold_weights(file):
                return "holds tensors"
            if count > MOST_FILES or (size := size + file.size) > MOST_BYTES:
                return "too large"
        return None
    return "cannot be read"


def _has_changed(file: File) -> bool:
    try:
        return File.local(file.path, os.stat(file.path)) != file
    except OSError:
        return True


def _leads_outside(path: str, home: Folder) -> bool:
    """Say whether links lead out of a folder. In the Hugging Face cache every file is a link into `blobs`."""
    target = os.path.realpath(path)
    is_inside = any(target.startswith(os.path.join(os.path.realpath(one), "")) for one in home.paths)
    return not is_inside and os.path.basename(os.path.dirname(target)) != "blobs"


def _named_code(files: Mapping[str, File], config: Any) -> set[str]:
    """Return the Python files that an `auto_map` names, and those which they import. They are read only as text."""
    configs = [config]
    for name in filter(LOADED.fullmatch, files):
        with unless_unreadable():
            configs += [files[name].json()] if name.endswith("_config.json") else []
    # "module.Class" is in the model's folder, and "org/name--module.Class" is on the Hub.
    maps = " ".join(str(one.get("auto_map")) for one in configs if isinstance(one, Mapping))
    waiting, found = re.findall(r"'(\w+)\.\w+'", maps), set()
    while waiting:
        if (name := f"{waiting.pop()}.py") not in found:
            found.add(name)
            with unless_unreadable():
                imported = RELATIVE_IMPORT.findall(files[name].text()) if name in files else []
                waiting += [module for module in imported if f"{module}.py" in files]
    return found
