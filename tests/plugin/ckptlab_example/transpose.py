"""An option of `merge` that transposes matrices."""

from ckptlab.basics.options import Option, words
from ckptlab.transforms import Transform, matching
from ckptlab.view.expressions import permute


def transpose(view, options):
    chosen = matching(view.path, view.states, "transpose", options["transpose"])
    return view.changed(lambda name, tensor: permute(tensor, (1, 0)) if name in chosen else tensor) if chosen else view


TRANSFORM = Transform(transpose, 45, (Option("transpose", words("GLOB"), "Transpose the matrices that match these."),))
