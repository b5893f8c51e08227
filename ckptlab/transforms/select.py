"""Choosing tensors by name and by state."""

from __future__ import annotations

from dataclasses import replace

from ckptlab.basics.options import Option, words
from ckptlab.errors import CkptlabError
from ckptlab.transforms import Options, Transform, matching
from ckptlab.view.view import View


def select(view: View, options: Options) -> View:
    """Keep the chosen states of the chosen names. By default that is the most precise copy of every weight."""
    path, wanted, include = view.path, options.get("states"), options.get("include")
    for state in wanted or ():
        view.require_state(state, "states")
    kept = set(view.states) if include is None else matching(path, view.states, "include", include)
    kept -= matching(path, view.states, "exclude", options.get("exclude"))
    found = ((name, [view.state_of(name, one) for one in wanted or [None]]) for name in view.states if name in kept)
    if not (states := {name: tuple(filter(None, held)) for name, held in found if any(held)}):
        narrowed = ("states", "include", "exclude") if wanted or len(kept) < len(view.states) else ()
        advice = "Check states, include and exclude." if narrowed else "Open the file or folder that has them."
        raise CkptlabError(f"{path} has no weights to merge. {advice}", path, *narrowed)
    return replace(view, states=states)


HELP = "Take one state, such as `weight` or `exp_avg`, under plain names; or several, as `name::state`."
STATES = Option("states", words("STATE"), HELP, flag="--state", example="weight, exp_avg", rare=True)
OPTIONS = (
    Option(
        "include", words("GLOB"), "Take only the names that match these glob patterns.", example="*.mlp.*", rare=True
    ),
    Option(
        "exclude", words("GLOB"), "Leave out the names that match these glob patterns.", example="lm_head.*", rare=True
    ),
    STATES,
)
TRANSFORM = Transform(select, 10, OPTIONS)
