"""The ZeRO paper's 7.5B model, as a file with a header and a hole."""

import json
import struct

import ckptlab

LAYERS, WIDTH = 75, 10_000
PARAMETERS = LAYERS * WIDTH**2


def hollow_model(folder):
    size = 2 * WIDTH**2
    entry = {"dtype": "F16", "shape": [WIDTH, WIDTH]}
    entries = {f"layers.{n}.weight": entry | {"data_offsets": [n * size, (n + 1) * size]} for n in range(LAYERS)}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + LAYERS * size)
    return ckptlab.open(folder / "model.safetensors")
