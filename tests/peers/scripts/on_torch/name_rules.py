"""Write ckptlab/models/transformers_names.json from the installed transformers.

Run it in the peers' environment after an upgrade of transformers. It builds every model that may have rules on the
meta device, to learn where its inner models lie, and takes a few minutes.
"""

import collections
import json
import re
import sys
from pathlib import Path

import torch
import transformers
from transformers import conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

TARGET = Path(__file__).parents[4] / "ckptlab/models/transformers_names.json"
MAPPING = conversion_mapping._build_checkpoint_conversion_mapping()


def operation(op):
    """Describe what loading does to the tensors on disk. ckptlab refuses what goes by its class's name."""
    match kind := type(op).__name__:
        case "MergeModulelist" if op.dim == 0:
            return ["stack"]
        case "Concatenate":
            return ["concat", op.dim, *filter(None, [op.num_shards_attribute])]
        case "Chunk" if not op.num_shards_attribute:
            return ["chunk", op.dim]
        case "Split":
            return ["split", op.dim]
        case "Transpose":
            return ["keep"] if op.check_dims else ["transpose", op.dim0, op.dim1]
        case "Interleave" if not op.inverse:
            return ["deinterleave", op.dim]
    return [kind]


def side(patterns, templates):
    """Give each name's pattern, and its template too unless that is the pattern without anchors and escapes."""
    names = [
        pattern if re.sub(r"^\^|\\(?=\.)", "", pattern) == template else {"pattern": pattern, "template": template}
        for pattern, template in zip(patterns, templates, strict=True)
    ]
    return names[0] if len(names) == 1 else names


def rule(loading):
    saving, kind = loading.reverse_transform(), type(loading).__name__
    steps = [operation(op) for op in getattr(loading, "operations", ())]
    steps = steps or {"WeightRenaming": [], "PrefixChange": [["optional"]]}.get(kind, [[kind]])
    disk, memory = (side(a.source_patterns, b.target_patterns) for a, b in ((loading, saving), (saving, loading)))
    return [disk, memory, *steps]


def rule_sets():
    """Return each distinct list of rules under the first key that has it, and that key for every key."""
    first, names = {}, {}
    for key, transforms in MAPPING.items():
        names[key] = first.setdefault(json.dumps([rule(one) for one in transforms]), key)
    return {key: json.loads(text) for text, key in first.items()}, names


def scopes(model, names):
    """List [prefix pattern, rule set] for a model and its inner models. "@key" stands for that sub-config's model."""
    found, seen, free = [], collections.defaultdict(list), []
    chosen = {
        id(getattr(model.config, key, None)): key
        for key, kind in model.config.sub_configs.items()
        if kind is transformers.AutoConfig
    }
    for path, module in model.named_modules():
        if not isinstance(module, transformers.PreTrainedModel) or any(path.startswith(one) for one in free):
            continue
        inner = path.removeprefix(model.base_model_prefix).removeprefix(".")
        prefix = f"({model.base_model_prefix}.)?" if path and model.base_model_prefix else ""
        prefix += f"{inner}." if inner else ""
        name, model_type = type(module).__name__, module.config.model_type
        key = name if name in names else model_type
        if path and id(module.config) in chosen and not name.endswith("Backbone"):
            free.append(f"{path}.")
            found.append([prefix, f"@{chosen[id(module.config)]}", model_type])
        elif key in names and not any(not one or path.startswith(f"{one}.") for one in seen[key] + seen[name]):
            found.append([prefix, names[key]])
            seen[key].append(path)
            seen[name].append(path)
    return found


def guessed_scopes(name, model_type, base, names):
    """List the scopes of a class that does not build. "?" says that it may have inner models with further rules."""
    kind = getattr(transformers, name, None)
    found = [["", names[key]] for key in (name, model_type) if key in names][:1]
    if base != name and base in names:
        found.append([f"({kind.base_model_prefix}.)?", names[base]])
    return [*found, ["", "?"]] if found and CONFIG_MAPPING[model_type].sub_configs else found


def models():
    """Yield each model type that may have rules, with its classes. The class that generates comes first."""
    classes = collections.defaultdict(dict)
    tables = [name for name in vars(modeling_auto) if re.fullmatch("MODEL_.*MAPPING_NAMES", name)]
    for table in sorted(tables, key=lambda name: (not re.search("IMAGE_TEXT_TO_TEXT", name), "CAUSAL_LM" not in name)):
        for model_type, listed in getattr(modeling_auto, table).items():
            classes[model_type] |= dict.fromkeys([listed] if isinstance(listed, str) else listed)
    for key in MAPPING:
        if key[0].isupper() and (config := getattr(getattr(transformers, key, None), "config_class", None)):
            classes[config.model_type][key] = None
    for model_type, listed in sorted(classes.items()):
        if model_type in CONFIG_MAPPING and (
            MAPPING.keys() & {model_type, *listed} or CONFIG_MAPPING[model_type].sub_configs
        ):
            yield model_type, list(listed)


def built(name):
    """Return a model of its default config, with no weights, or None if that config does not build."""
    try:
        kind = getattr(transformers, name)
        with torch.device("meta"):
            return kind(kind.config_class())
    except Exception as error:
        print(f"{name}: {error!r:.100}", file=sys.stderr)
        return None


def main(build=built):
    rules, names = rule_sets()
    table = {}
    for model_type, classes in models():
        groups, base = {}, modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
        for name in classes:
            if (model := build(name)) is not None:
                found = scopes(model, names)
            else:
                found = guessed_scopes(name, model_type, base, names)
            groups.setdefault(json.dumps(found), []).append(name)
        if set(groups) != {"[]"}:
            table[model_type] = [
                {"classes": listed, "scopes": json.loads(text), **({"inner": True} if base in listed else {})}
                for text, listed in groups.items()
            ]

    used = {scope[1] for groups in table.values() for group in groups for scope in group["scopes"]}
    rules = {key: listed for key, listed in rules.items() if key in used}

    def lines(entries):
        return ",\n".join(f"{json.dumps(key)}:{json.dumps(one, separators=(',', ':'))}" for key, one in entries.items())

    head = f'"version":1,"transformers":"{transformers.__version__}"'
    TARGET.write_text(f'{{{head},\n"models":{{\n{lines(table)}}},\n"rules":{{\n{lines(rules)}}}}}\n')


if __name__ == "__main__":
    main()
