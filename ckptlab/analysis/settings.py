"""A run's saved settings as a table, with those that people look for at the top."""

import re
from collections.abc import Iterator, Mapping

import pandas as pd

# Patterns for the last part of a setting's name, in the order in which they are listed.
SOUGHT = (
    "architectures|model_type",
    "global_steps?|iteration|step",
    "lr|learning_rate|max_lr|_?last_lr",
    "global_batch_size|.*train_batch_size|.*micro_batch_size.*|gradient_accumulation_steps",
    "seq_length|max_position_embeddings",
    "num_(hidden_)?layers|hidden_size|num_attention_heads|num_key_value_heads|num_(local_)?experts|vocab_size",
    "stage|zero_stage|.*world_size|.*parallel_size",
    "(params_|torch_)?dtype|bf16|fp16",
    "global_samples|consumed_train_.*|epoch",
)
EMPTY = ("", "None", "{}", "[]", "()")


def settings(metadata: Mapping[str, object]) -> pd.DataFrame:
    """List each setting under its dotted name. Those with no value come last."""
    return pd.DataFrame(sorted(_flattened(metadata), key=_place), columns=["setting", "value"])


def _flattened(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value)


def _place(setting: tuple[str, str]) -> tuple[bool, int]:
    name = setting[0].removesuffix(".enabled").rpartition(".")[2]
    return setting[1] in EMPTY, next((at for at, one in enumerate(SOUGHT) if re.fullmatch(one, name)), len(SOUGHT))
