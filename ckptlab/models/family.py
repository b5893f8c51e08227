"""Families of models, loaded from their TOML files.

A family says which *roles* a model has, such as `mlp_out`, and what each *naming* calls them. Hugging Face's naming
decides the roles and their order.
"""

from __future__ import annotations

import functools
import itertools
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from importlib.resources.abc import Traversable
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

from ckptlab.basics.plugins import registered
from ckptlab.core.regions import Shape
from ckptlab.errors import CkptlabError

HUGGING_FACE, MEGATRON_CORE, META = "huggingface", "megatron", "meta"
KINDS = ("weight", "bias")
# A module's number, or that of a grouped projection's expert.
NUMBER = re.compile(r"(?<![^.\n])[0-9]{1,9}(?=\.)|(?:(?<=\.weight)|(?<=\.bias))[0-9]{1,9}$", re.MULTILINE)
COUNTER = re.compile(r"\{(layer|extra|expert|n)\}")
# transformers computes these from the config.
DERIVED = re.compile(r"rope\.freqs|.*\.inv_freq|.*\.attn\.(masked_)?bias")
ALWAYS_KNOWN = {  # a file may use these namings without listing them under [trainers]
    MEGATRON_CORE: {"title": "Megatron-Core"},
    "megatron_deepspeed": {"title": "Megatron-DeepSpeed"},
    META: {"title": "Meta", "interleaved": True},
}
JOINS = ("rows", "per_head", "alternating", "stacked")

Settings = Mapping[str, Any]


class TensorRole(NamedTuple):
    axes: str  # of its weight as [out, in]; each is the name of a setting
    tp: str | None = None  # the axis that tensor parallelism cuts
    rotary: bool = False  # rotary embeddings turn pairs of its rows
    when: str | None = None  # the setting, or the kind of layer, without which a model lacks it
    per_expert: bool = False
    copy_of: str | None = None  # the role whose tensor it repeats


class Naming(NamedTuple):
    """What holds for all of one framework's names."""

    title: str
    interleaved: bool = False  # rotary embeddings pair neighbouring rows, unless the checkpoint says otherwise
    like: str | None = None  # the naming whose facts and modules it starts from
    usual: Mapping[str, Any] = MappingProxyType({})  # config.json's keys as its own models have them
    prediction: Sequence[str] = ()  # how a layer's names begin, and then each way in which a prediction layer's do


class Module(NamedTuple):
    """What a naming holds under one name: a role, or several joined."""

    template: str
    roles: tuple[str, ...]
    is_fused: bool = False  # in some family, though this one may have only one of its roles
    also: tuple[str, ...] = ()  # other spellings, which are read and not written
    te: str | None = None  # its spelling under Transformer Engine's layer spec
    te_when: str | None = None  # the setting, or the kind of layer, that this spelling needs
    join: str = "rows"  # one of JOINS
    transposed: bool = False  # its weight is [in, out]
    bare: bool = False  # the template is its weight's whole name
    bias: str | None = None  # its bias's whole name, if that does not follow from the template
    stacks_experts: bool = False  # on a leading axis

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.template, *self.also, *filter(None, [self.te]))

    def spelt(self, template: str, kind: str) -> str:
        if self.bias and kind == "bias":
            return self.bias
        if self.bare:
            return template if kind == "weight" else f"{template}_{kind}"
        return template.replace("{kind}", kind) if "{kind}" in template else f"{template}.{kind}"


class Part(NamedTuple):
    """One role's tensor, whatever a naming joins it with. Prediction layers are numbered after the model's own."""

    role: str
    layer: int | None = None
    kind: str = "weight"
    expert: int | None = None

    def __str__(self) -> str:
        expert = "" if self.expert is None else f" of expert {self.expert}"
        return f"the {self.kind} of {self.role}{expert}" + ("" if self.layer is None else f" in layer {self.layer}")


class Place(NamedTuple):
    """Where one named tensor belongs in a model."""

    name: str
    module: Module
    layer: int | None
    kind: str
    expert: int | None = None

    def parts(self, experts: int) -> list[Part]:
        """Return what it holds, expert by expert."""
        numbers = range(experts) if self.module.stacks_experts else [self.expert]
        return [Part(role, self.layer, self.kind, number) for number in numbers for role in self.module.roles]


class ConfigKey(NamedTuple):
    setting: str
    also: str | None = None  # another key for the same, which is read and not written
    when: str | None = None  # the setting without which it is not written


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    model_type: str
    architecture: str
    positions: str
    roles: Mapping[str, TensorRole]
    namings: Mapping[str, tuple[Module, ...]]
    trainers: Mapping[str, Naming]
    config: Mapping[str, ConfigKey]  # by key of config.json
    absent: Mapping[str, Any] = field(default_factory=dict)  # what transformers takes for a key that is left out
    constants: Mapping[str, Any] = field(default_factory=dict)  # keys of config.json for which no other value converts
    defaults: Settings = field(default_factory=dict)  # assumed of settings that nothing records
    requires: Settings = field(default_factory=dict)  # settings that config.json has no key for
    biases: Mapping[str, bool | str] = field(default_factory=dict)  # by role; or the setting that says
    expresses: tuple[str, ...] = ()  # a trainer's arguments that it accounts for, though no setting does
    parameter_order: str = ""  # the words of its Hugging Face names, in the order of a module's children
    ordered_alike: tuple[str, ...] = ()  # other model types that have this order

    @functools.cached_property
    def patterns(self) -> dict[str, dict[str, tuple[Module, str, list[str]]]]:
        """For each naming and each name with `#` for its numbers: the module, the kind, and what the numbers count."""
        return {
            naming: {
                COUNTER.sub("#", module.spelt(template, kind)): (module, kind, COUNTER.findall(template))
                for module in modules
                for template in module.spellings
                for kind in KINDS
            }
            for naming, modules in self.namings.items()
        }

    def place_of(self, naming: str, name: str) -> Place | None:
        """Return the place of a name. Its `layer` is the number in the name, which may count prediction layers."""
        if (found := self.patterns[naming].get(NUMBER.sub("#", name))) is None:
            return None
        numbers = dict(zip(found[2], map(int, NUMBER.findall(name)), strict=False))
        return Place(name, found[0], numbers.get("layer", numbers.get("extra")), found[1], numbers.get("expert"))

    def places(self, settings: Settings, naming: str = HUGGING_FACE, te: bool = False) -> Iterator[Place]:
        """Yield every tensor of a model in model order, a tied head too. `te` takes Transformer Engine's spellings."""
        modules, layers = self.namings[naming], settings["layers"]
        inside, extra = ([one for one in modules if word in one.template] for word in ("{layer}", "{extra}"))
        before = modules[: modules.index(inside[0])]
        yield from self._places(before, settings, None, te)
        for layer in range(layers + settings.get("prediction_layers", 0)):
            is_sparse = bool(settings.get("experts")) and layer not in settings["dense_layers"]
            kinds = {"sparse": is_sparse, "dense": not is_sparse, "prediction": layer >= layers}
            yield from self._places(extra if extra and layer >= layers else inside, {**settings, **kinds}, layer, te)
        yield from self._places([one for one in modules if one not in (*before, *inside, *extra)], settings, None, te)

    def _places(self, modules: Iterable[Module], settings: Settings, layer: int | None, te: bool) -> Iterator[Place]:
        held = (one for one in modules if (when := self.roles[one.roles[0]].when) is None or settings.get(when))
        for is_numbered, run in itertools.groupby(held, lambda one: "{expert}" in one.template):
            for expert, module in itertools.product(range(settings["experts"]) if is_numbered else [None], run):
                is_te = te and (module.te_when is None or settings.get(module.te_when))
                numbers = {"layer": layer, "extra": (layer or 0) - settings["layers"], "expert": expert}
                for kind in KINDS[: 1 + self.has_bias(module.roles[0], settings)]:
                    name = module.spelt((is_te and module.te) or module.template, kind)
                    yield Place(name.format(**numbers), module, layer, kind, expert)

    def has_bias(self, role: str, settings: Settings) -> bool:
        bias = self.biases.get(role, False)
        return bool(settings.get(bias) if isinstance(bias, str) else bias)

    def rows(self, role: str, sizes: Settings) -> int:
        return int(sizes[self.roles[role].axes.split()[0]])

    def shape(self, place: Place, sizes: Settings) -> Shape:
        module = place.module
        rows = [self.rows(role, sizes) for role in module.roles]
        columns = [int(sizes[axis]) for axis in self.roles[module.roles[0]].axes.split()[1:] if place.kind == "weight"]
        shape = [rows[0] if module.join == "stacked" else sum(rows), *columns]
        leading = [sizes["experts"]] if module.stacks_experts else []
        leading += [len(rows)] * (module.join == "stacked")
        return (*leading, *(reversed(shape) if module.transposed else shape))


@functools.cache
def families() -> tuple[Family, ...]:
    """Load every registered family. An entry point names a package, and each TOML file in it is a family."""
    return tuple(load_families(map(resources.files, registered("ckptlab.families", ModuleType))))


def load_families(folders: Iterable[Traversable]) -> Iterator[Family]:
    """Yield the families in these folders. A file extends one of its own folder, or else the first of that name."""
    paths = ((folder, file) for folder in folders for file in sorted(folder.iterdir(), key=str))
    files = {(folder, file.name.removesuffix(".toml")): file for folder, file in paths if file.name.endswith(".toml")}
    parse = functools.cache(tomllib.loads)  # most files share a base

    def extended(folder: Traversable, stem: str) -> dict[str, Any]:
        own = dict(parse(files[folder, stem].read_text("utf-8")))
        if (name := own.pop("extends", None)) is None:
            return own
        homes = {other: home for home, other in reversed(files)}
        base = extended(folder if (folder, name) in files and name != stem else homes[name], name)
        base.pop("ordered_alike", None)  # they are like the base, and this file may have another order
        if "trainers" in own:
            inherited = base.get("trainers", {})
            own["trainers"] = {naming: inherited.get(naming, {}) | facts for naming, facts in own["trainers"].items()}
        return base | {key: base.get(key, {}) | one if isinstance(one, dict) else one for key, one in own.items()}

    for key, file in files.items():
        try:
            if "model_type" in (own := parse(file.read_text("utf-8"))):
                yield _family(extended(*key), own)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = {KeyError: f"{error} is not defined", RecursionError: "it extends itself"}.get(type(error), error)
            raise CkptlabError(f"{file} does not describe a family: {cause}. Mend it.", file) from error


def _family(table: dict[str, Any], own: Mapping[str, Any]) -> Family:
    trainers: dict[str, Naming] = {}
    for naming, facts in (ALWAYS_KNOWN | table.get("trainers", {})).items():
        base = trainers[facts["like"]]._asdict() if "like" in facts else {}
        trainers[naming] = Naming(**base | facts | {"usual": base.get("usual", {}) | facts.get("usual", {})})
    listed = {naming: entries for naming in (HUGGING_FACE, *trainers) if (entries := table.pop(naming, None))}
    used = [role for module in _modules(listed[HUGGING_FACE], None) for role in module.roles]
    described = {role: TensorRole(**table["roles"][role]) for role in (*used, *table.get("biases", ()))}
    roles = {role: described[role] for role in used}
    namings = {naming: tuple(_modules(entries, roles)) for naming, entries in listed.items()}
    for naming, trainer in trainers.items():
        if trainer.like and (changed := namings.pop(naming, None)) is not None and trainer.like in namings:
            taken = {role for module in changed for role in module.roles}
            namings[naming] = (*(one for one in namings[trainer.like] if taken.isdisjoint(one.roles)), *changed)
    for naming, modules in namings.items():
        held = [role for module in modules for role in module.roles]
        needed = [role for role in roles if naming in own and not roles[role].copy_of]
        # An inherited naming may lack a role. A conversion is then refused.
        if odd := [role for role in roles if held.count(role) > 1 or (role in needed and role not in held)]:
            raise ValueError(f"[{naming}] must use the role {odd[0]} once")
        if naming in trainers and any(role.when == "prediction" for role in roles.values()):
            namings[naming] += tuple(_prediction_modules(modules, trainers[naming].prediction))
    if odd := [name for name, role in roles.items() if role.tp not in (None, *role.axes.split())]:
        raise ValueError(f"the tp of {odd[0]} must be one of its axes")
    if table["positions"] not in ("rotary", "learned", "alibi"):
        raise ValueError("positions must be rotary, learned or alibi")
    config = {
        key: ConfigKey(**entry) if isinstance(entry, dict) else ConfigKey(entry)
        for key, entry in table["config"].items()
        if entry
    }
    biases = {
        role: config.setdefault(bias, ConfigKey(bias)).setting if isinstance(bias, str) else bias
        for role, bias in table.get("biases", {}).items()
    }
    table["constants"] = {key: value for key, value in table.get("constants", {}).items() if key not in config}
    table |= {"roles": roles, "namings": namings, "trainers": trainers, "config": config, "biases": biases}
    return Family(**table)


def _modules(entries: Mapping[str, Any], used: Mapping[str, TensorRole] | None) -> Iterator[Module]:
    """Yield the modules of a naming, with only the `used` roles. An entry that is `false` drops an inherited one."""
    for template, entry in entries.items():
        keys = dict(entry) if isinstance(entry, dict) else {"role": entry}
        roles, also = keys.pop("concat", None) or [keys.pop("role")], keys.pop("also", ())
        if keys.get("join", "rows") not in JOINS:
            raise ValueError(f"the join of {template} must be one of {', '.join(JOINS)}")
        if kept := tuple(role for role in roles if role and (used is None or role in used)):
            keys["stacks_experts"] = bool(used and used[kept[0]].per_expert) and "{expert}" not in template
            yield Module(template, kept, len(roles) > 1, (also,) if isinstance(also, str) else tuple(also), **keys)


def _prediction_modules(modules: Iterable[Module], prefixes: Sequence[str]) -> Iterator[Module]:
    """Yield each module of a layer again, as a prediction layer has it."""
    for module in modules:
        if prefixes and module.template.startswith(prefixes[0]):
            first, *others = (one.replace(prefixes[0], new) for new in prefixes[1:] for one in module.spellings)
            te = module.te and module.te.replace(prefixes[0], prefixes[1])
            yield module._replace(template=first, also=tuple(others), te=te)


def architecture_of(config: Mapping[str, Any]) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def family_of(config: Mapping[str, Any]) -> Family | None:
    """Return the family of a config's architecture, or failing that of its model type."""
    named = [family for family in families() if family.architecture == architecture_of(config)]
    return next(iter(named or (family for family in families() if family.model_type == config.get("model_type"))), None)


def trainers() -> dict[str, Naming]:
    """Return every naming but Hugging Face's."""
    return {naming: trainer for family in reversed(families()) for naming, trainer in family.trainers.items()}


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


@functools.lru_cache(2)  # opening and planning ask several times, of up to a hundred thousand names
def _patterns_of(lines: str) -> set[str]:
    return set(NUMBER.sub("#", lines).split("\n"))


def best_fit(names: Iterable[str], namings: Iterable[str]) -> tuple[Family, str] | None:
    """Return the family and naming that place the most of `names`, among those that find their attention.

    Of several that place as many, the one with the fewest modules is taken.
    """
    held, fits = _patterns_of("\n".join(names)), {}
    for naming in namings:
        for family in families():
            patterns = family.patterns.get(naming, {})
            placed = [patterns[key][0] for key in held & patterns.keys()]
            if any("q" in module.roles or "kv_up" in module.roles for module in placed):
                fits[family, naming] = len(placed), -len(family.namings[naming])
    return max(fits, key=fits.__getitem__, default=None)
