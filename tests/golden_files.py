"""Reads tests/golden, whose README gives the format."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parent / "golden"
TOLERANCE = {"atol": 1e-10, "rtol": 1e-10}


@dataclass
class Golden:
    attrs: dict
    inputs: dict
    out: torch.Tensor
    grad_out: torch.Tensor
    grads: dict
    cotangents: dict
    second_grads: dict


def golden_paths(folder):
    paths = sorted((ROOT / folder).glob("*.npz"))
    assert paths, f"no golden files in {ROOT / folder}"
    return paths


def load_golden(path):
    """The dictionaries are keyed by input name; `second_grads` also has "grad_out"."""
    with np.load(path, allow_pickle=False) as file:
        attrs = json.loads(str(file["attrs"]))
        tensors = {key: torch.from_numpy(file[key]) for key in file.files if key != "attrs"}
    out, grad_out = tensors.pop("out"), tensors.pop("grad_out")

    def take(prefix):
        return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}

    grads, cotangents, second_grads = take("grad_"), take("cot_"), take("grad2_")
    return Golden(attrs, tensors, out, grad_out, grads, cotangents, second_grads)
