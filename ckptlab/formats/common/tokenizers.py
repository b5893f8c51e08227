"""Telling whether two folders hold one tokenizer. Saving a tokenizer anew changes its bytes, and not what it does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptlab.formats.common.serving_files import VOCABULARY
from ckptlab.storage.files import File

Files = Mapping[str, File]
WHOLE, SETTINGS = "tokenizer.json", "tokenizer_config.json"


def tokenizer_change(ours: Files, theirs: Files) -> str | None:
    """Name the part of our tokenizer that is not theirs, if there is one. A part that we lack is no change."""
    if (vocabularies := {*filter(VOCABULARY.fullmatch, ours)}) and not _same_tokens(vocabularies, ours, theirs):
        return "vocabulary"
    own, others = _settings(ours), _settings(theirs)
    return next((key.replace("_", " ") for key, value in own.items() if value and value != others[key]), None)


def _same_tokens(vocabularies: set[str], ours: Files, theirs: Files) -> bool:
    if WHOLE in ours and WHOLE in theirs:
        return _same_bytes(ours[WHOLE], theirs[WHOLE]) or _tokens(ours[WHOLE]) == _tokens(theirs[WHOLE])
    shared = [*(vocabularies & theirs.keys())]
    return (
        bool(shared)
        and all(_same_bytes(ours[name], theirs[name]) for name in shared)
        and _added(ours) <= _added(theirs)
    )


def _same_bytes(a: File, b: File) -> bool:
    return a.size == b.size and a.head(a.size) == b.head(b.size)


def _tokens(file: File) -> int:
    """Return a hash of the tokens and their numbers, so that two large vocabularies are never in memory at once."""
    saved = file.json()
    model, added = saved.get("model"), saved.get("added_tokens")
    vocabulary = model.get("vocab") if isinstance(model, Mapping) else None
    if isinstance(vocabulary, list):  # a unigram model's tokens, each with its score
        vocabulary = {str(one[:1] if isinstance(one, list) else one): at for at, one in enumerate(vocabulary)}
    pairs = [*vocabulary.items()] if isinstance(vocabulary, Mapping) else [(saved, None)]
    pairs += (
        [(one.get("content"), one.get("id")) for one in added if isinstance(one, dict)]
        if isinstance(added, list)
        else []
    )
    return hash(frozenset(map(str, pairs)))


def _added(files: Files) -> set[str]:
    """Return the tokens that were added to a tokenizer which has no tokenizer.json."""
    decoder = files[SETTINGS].json().get("added_tokens_decoder") if SETTINGS in files else None
    listed = files["added_tokens.json"].json() if "added_tokens.json" in files else {}
    return {*listed, *(str(_text(one)) for one in (decoder.values() if isinstance(decoder, Mapping) else ()))}


def _settings(files: Files) -> dict[str, Any]:
    """Return what a prompt depends on, beside the vocabulary. Trainers set the padding token as they please."""
    saved = files[SETTINGS].json() if SETTINGS in files else {}
    template = saved.get("chat_template")
    if isinstance(template, list):
        template = next((one.get("template") for one in template if _text(one, "name") == "default"), None)
    if file := files.get("chat_template.jinja"):
        template = file.text()
    tokens = {key: _text(saved.get(key)) for key in ("bos_token", "eos_token")}
    return {"chat_template": str(template or "").strip(), **tokens}


def _text(token: Any, key: str = "content") -> Any:
    return token.get(key) if isinstance(token, Mapping) else token
