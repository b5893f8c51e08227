"""Families of models, loaded from their TOML files.

A family says which *roles* a model has, such as `mlp_out`, and what each *naming* calls them. Hugging Face's naming
decides the roles and their order.
"""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from importlib.resources.abc import Traversable
from types import ModuleType
from typing import Any, NamedTuple

from ckptlab.basics.plugins import registered
from ckptlab.core.regions import Shape
from ckptlab.errors import CkptlabError

HUGGING_FACE, MEGATRON_CORE, META = "huggingface", "megatron", "meta"
TRAINERS = {MEGATRON_CORE: "Megatron-Core", "megatron_deepspeed": "Megatron-DeepSpeed", META: "Meta"}
KINDS = ("weight", "bias")
NUMBER = re.compile(r"(?<![^.\n])[0-9]{1,9}(?=\.)")
DERIVED = re.compile(
    r"rope\.freqs|.*\.inv_freq|.*\.attn\.(masked_)?bias"
)  # transformers computes these from the config


class TensorRole(NamedTuple):
    axes: str  # of its weight as [out, in]; each is the name of a setting
    tp: str | None = None  # the axis that tensor parallelism cuts
    rotary: bool = False  # rotary embeddings turn pairs of its rows


class Module(NamedTuple):
    """What a naming holds under one name: a role, or several joined along their rows."""

    template: str
    roles: tuple[str, ...]
    is_fused: bool = False  # in some family, though this one may have only one of its roles
    also: str | None = None  # another spelling
    per_head: bool = False  # each key head's queries, key and value lie together
    transposed: bool = False  # its weight is [in, out]


class Place(NamedTuple):
    """Where one tensor belongs in a model."""

    module: Module
    layer: int | None
    kind: str

    @property
    def name(self) -> str:
        return _spelt(self.module.template, self.kind).replace("{layer}", str(self.layer))


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    model_type: str
    architecture: str
    positions: str
    roles: Mapping[str, TensorRole]
    namings: Mapping[str, tuple[Module, ...]]
    config: Mapping[str, str]  # the setting that each key of config.json holds
    defaults: Mapping[str, Any] = field(default_factory=dict)  # assumed of settings that nothing records
    requires: Mapping[str, Any] = field(default_factory=dict)  # settings that config.json has no key for
    biases: Mapping[str, bool | str] = field(default_factory=dict)  # by role; or the key of config.json that says
    expresses: tuple[str, ...] = ()  # a trainer's arguments that it accounts for, though most families do not
    parameter_order: str = ""  # the words of its Hugging Face names, in the order of a module's children
    ordered_alike: tuple[str, ...] = ()  # other model types that have this order

    @functools.cached_property
    def patterns(self) -> dict[str, dict[str, tuple[Module, str]]]:
        """For each naming, the module and kind of each name, with `#` for its numbers."""
        return {
            naming: {
                re.sub(r"\{(layer|n)\}", "#", _spelt(template, kind)): (module, kind)
                for module in modules
                for template in filter(None, (module.template, module.also))
                for kind in KINDS
            }
            for naming, modules in self.namings.items()
        }

    def place_of(self, naming: str, name: str) -> Place | None:
        if (found := self.patterns[naming].get(NUMBER.sub("#", name))) is None:
            return None
        return Place(found[0], int(NUMBER.findall(name)[0]) if "{layer}" in found[0].template else None, found[1])

    def places(self, config: Mapping[str, Any], layers: int) -> Iterator[Place]:
        """Yield every tensor of a Hugging Face model of this family, in model order."""
        modules = self.namings[HUGGING_FACE]
        inside = [module for module in modules if "{layer}" in module.template]
        before = modules[: modules.index(inside[0])]
        after = [module for module in modules if module not in (*before, *inside)]
        for group, layer in [(before, None), *((inside, layer) for layer in range(layers)), (after, None)]:
            for module in group:
                bias = self.biases.get(module.roles[0], False)
                has_bias = config.get(bias) if isinstance(bias, str) else bias
                yield from (Place(module, layer, kind) for kind in KINDS[: 1 + bool(has_bias)])

    def shape(self, place: Place, sizes: Mapping[str, Any]) -> Shape:
        shapes = [[int(sizes[axis]) for axis in self.roles[role].axes.split()] for role in place.module.roles]
        shape = (sum(one[0] for one in shapes), *shapes[0][1:])
        return shape[:1] if place.kind == "bias" else shape[::-1] if place.module.transposed else shape


def _spelt(template: str, kind: str) -> str:
    return template.replace("{kind}", kind) if "{kind}" in template else f"{template}.{kind}"


@functools.cache
def families() -> tuple[Family, ...]:
    """Load every registered family. An entry point names a package, and each TOML file in it is a family."""
    return tuple(load_families(map(resources.files, registered("ckptlab.families", ModuleType))))


def load_families(folders: Iterable[Traversable]) -> Iterator[Family]:
    """Yield the families in these folders. A file extends one of its own folder, or else the first of that name."""
    paths = ((folder, file) for folder in folders for file in sorted(folder.iterdir(), key=str))
    files = {(folder, file.name.removesuffix(".toml")): file for folder, file in paths if file.name.endswith(".toml")}

    def extended(folder: Traversable, stem: str) -> dict[str, Any]:
        own = tomllib.loads(files[folder, stem].read_text("utf-8"))
        if (name := own.pop("extends", None)) is None:
            return own
        homes = {other: home for home, other in reversed(files)}
        base = extended(folder if (folder, name) in files and name != stem else homes[name], name)
        return base | {key: base.get(key, {}) | one if isinstance(one, dict) else one for key, one in own.items()}

    for key, file in files.items():
        try:
            if "model_type" in (own := tomllib.loads(file.read_text("utf-8"))):
                yield _family(extended(*key), own)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = {KeyError: f"{error} is not defined", RecursionError: "it extends itself"}.get(type(error), error)
            raise CkptlabError(f"{file} does not describe a family: {cause}. Mend it.", file) from error


def _family(table: dict[str, Any], own: Mapping[str, Any]) -> Family:
    listed = {naming: entries for naming in (HUGGING_FACE, *TRAINERS) if (entries := table.pop(naming, None))}
    used = [role for module in _modules(listed[HUGGING_FACE], None) for role in module.roles]
    described = {role: TensorRole(**table["roles"][role]) for role in (*used, *table.get("biases", ()))}
    roles = {role: described[role] for role in used}
    namings = {naming: tuple(_modules(entries, used)) for naming, entries in listed.items()}
    for naming, modules in namings.items():
        held = [role for module in modules for role in module.roles]
        # An inherited naming may lack a role. An export from it is then refused.
        if odd := [role for role in roles if held.count(role) > 1 or (naming in own and role not in held)]:
            raise ValueError(f"[{naming}] must use the role {odd[0]} once")
    if odd := [name for name, role in roles.items() if role.tp not in (None, *role.axes.split())]:
        raise ValueError(f"the tp of {odd[0]} must be one of its axes")
    if table["positions"] not in ("rotary", "learned", "alibi"):
        raise ValueError("positions must be rotary, learned or alibi")
    switches = {key: key for key in table.get("biases", {}).values() if isinstance(key, str)}
    config = {key: setting for key, setting in table["config"].items() if setting} | switches
    table |= {"roles": roles, "namings": namings, "config": config}
    return Family(**table)


def _modules(entries: Mapping[str, Any], used: Iterable[str] | None) -> Iterator[Module]:
    """Yield the modules of a naming, with only the `used` roles. An entry that is `false` drops an inherited one."""
    for template, entry in entries.items():
        keys = dict(entry) if isinstance(entry, dict) else {"role": entry}
        roles = keys.pop("concat", None) or [keys.pop("role")]
        if kept := tuple(role for role in roles if role and (used is None or role in used)):
            yield Module(template, kept, len(roles) > 1, **keys)


def in_parameter_order(names: Iterable[str], model_type: object) -> list[str] | None:
    """Sort a Hugging Face model's names as its `parameters()` gives them. Return None if no family knows them all."""
    known = (one for one in families() if model_type == one.model_type or model_type in one.ordered_alike)
    if (family := max(known, key=lambda one: model_type == one.model_type, default=None)) is None:
        return None
    words = [*KINDS, *family.parameter_order.split()]
    try:
        return sorted(names, key=lambda name: [int(w) if w.isdecimal() else words.index(w) for w in name.split(".")])
    except ValueError:
        return None


def best_fit(names: Iterable[str], namings: Iterable[str]) -> tuple[Family, str] | None:
    """Return the family and naming that place the most of `names`, among those that find their attention."""
    held, fits = set(NUMBER.sub("#", "\n".join(names)).split("\n")), {}
    for naming in namings:
        for family in families():
            placed = [module for key, (module, _) in family.patterns.get(naming, {}).items() if key in held]
            if any("q" in module.roles for module in placed):
                fits[family, naming] = len(placed)
    return max(fits, key=fits.__getitem__, default=None)
