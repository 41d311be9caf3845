"""Seeded declarations over the functions of functions.h, arguments for them, and what they mean in plain torch."""

import math
import random
from dataclasses import dataclass

import torch

K = 0.25
SIZES = (0, 1, 1, 2, 2, 3, 3, 3, 5, 7, 8, 16, 17, 33)
LONG_SIZES = (70, 257, 1000, 2111)


def mix(a, b, c):
    return a * b + K * c, torch.tanh((a + c) * 0.5) * b


def recur(h, s, a, b, c):
    h = 0.5 * torch.tanh(h * a) + b
    s = s + K * (h * c - s)
    return h, s, h * s, s + a


@dataclass
class Slot:
    name: str
    dims: list[str]
    dtype: str = ""
    markers: tuple[str, ...] = ()

    def spelled(self):
        text = f'"{self.name}: {self.dtype}[{", ".join(self.dims)}]"'
        return "".join(f"{marker}(" for marker in self.markers) + text + ")" * len(self.markers)

    def axes(self, sizes):
        """`sizes` has "...0", "...1" and so on for the dimensions of `...`."""
        dots = [name for name in sizes if name.startswith("...")]
        return [axis for dim in self.dims for axis in (dots if dim == "..." else [dim])]


@dataclass
class Declaration:
    name: str
    loops: list[str]
    inputs: list[Slot]
    outputs: list[Slot]
    reversed: bool

    @property
    def is_scan(self):
        return "T" in self.loops

    def source(self):
        inputs, outputs = (", ".join(slot.spelled() for slot in slots) for slots in (self.inputs, self.outputs))
        text = f'FUSEDOPS_OP({self.name}).Inputs({{{inputs}}}).Outputs({{{outputs}}}).Attrs({{"k: double = {K}"}})'
        if not self.is_scan:
            return f"{text}.Map<mix>();\n"
        states = ", ".join(Slot(name, [loop for loop in self.loops if loop != "T"]).spelled() for name in "hs")
        return f'{text}.States({{{states}}}).Scan<recur>("T"){".Reversed()" * self.reversed};\n'

    def draw_sizes(self, rng, most):
        while True:
            dots = [f"...{index}" for index in range(rng.randrange(3))] * ("..." in self.loops)
            sizes = {name: rng.choice(SIZES) for name in [*dots, *self.loops] if name != "..."}
            if sizes and rng.random() < 0.6:
                sizes[rng.choice(list(sizes))] = rng.choice(LONG_SIZES)
            if math.prod(max(size, 1) for size in sizes.values()) <= most and sizes.get("T", 0) <= 70:
                return sizes

    def draw_arguments(self, rng, sizes, dtype):
        return [
            None
            if "Optional" in slot.markers and rng.random() < 0.3
            else draw_tensor(rng, [sizes.get(axis, 1) for axis in slot.axes(sizes)], dtype_of(slot, dtype))
            for slot in self.inputs
        ]

    def reference(self, sizes, *arguments):
        """In float64, on tensors of the whole nest's size."""
        order = sorted(sizes, key=lambda name: name != "T")
        full = torch.zeros([sizes[name] for name in order], dtype=torch.float64)
        values = {"h": full.sum(0), "s": full.sum(0)} if self.is_scan else {}
        for slot, tensor in zip(self.inputs, arguments, strict=True):
            value = full.new_zeros(()) if tensor is None else _spread(tensor.double(), slot.axes(sizes), order)
            is_state = "Initial" in slot.markers
            values[slot.name] = values[slot.name] + value.sum(0) if is_state else full + value
        if self.is_scan:
            state, steps = (values["h"], values["s"]), []
            rows = list(zip(*(values[name].unbind() for name in "abc"), strict=True))
            for row in reversed(rows) if self.reversed else rows:
                *state, y, z = recur(*state, *row)
                steps.insert(0 if self.reversed else len(steps), torch.stack([y, z]))
            y, z = torch.stack(steps, 1) if steps else (full, full)
            results = {"y": y, "z": z, "h": state[0][None], "s": state[1][None]}
        else:
            results = dict(zip("yz", mix(values["a"], values["b"], values["c"]), strict=True))
        return tuple(_summed(results[slot.name], order, slot.axes(sizes)) for slot in self.outputs)


def _spread(tensor, axes, order):
    named = [axis for axis in axes if axis != "1"]
    tensor = tensor.reshape([size for size, axis in zip(tensor.shape, axes, strict=True) if axis != "1"])
    tensor = tensor.permute([named.index(name) for name in order if name in named])
    return tensor[tuple(slice(None) if name in named else None for name in order)]


def _summed(tensor, order, axes):
    letters = dict(zip(order, "abcdefgh", strict=False))
    kept = "".join(letters[axis] for axis in axes if axis != "1")
    total = torch.einsum(f"{''.join(letters.values())}->{kept}", tensor)
    return total[tuple(None if axis == "1" else slice(None) for axis in axes)]


def dtype_of(slot, shared):
    if slot.dtype == "acc" or "Final" in slot.markers:
        return torch.promote_types(shared, torch.float32)
    return getattr(torch, slot.dtype) if slot.dtype else shared


def draw_tensor(rng, shape, dtype):
    """Contiguous, or else permuted, with gaps, or expanded."""
    plain = rng.random() < 0.4
    order = list(range(len(shape))) if plain else rng.sample(range(len(shape)), len(shape))
    steps = [1 if plain else rng.choice((1, 1, 1, 1, 2, 0)) for _ in shape]
    stored = torch.randn([shape[dim] * steps[dim] + (not plain) for dim in order], dtype=torch.float64)
    stored = (stored > 0 if dtype == torch.bool else stored).to(dtype).permute([*map(order.index, range(len(shape)))])
    cuts = [slice(not plain, None, step) if step else slice(0, 1) for step in steps]
    return stored[tuple(cuts)].expand(shape)


def _draw_declaration(rng, name, is_scan):
    loops = rng.sample(["...", "A", "B", "C"], rng.randint(not is_scan, 3)) + ["T"] * is_scan
    rng.shuffle(loops)

    def dims(chance, among=loops):
        chosen = [loop for loop in among if rng.random() < chance] + ["1"] * (rng.random() < 0.1)
        return rng.sample(chosen, len(chosen)) if rng.random() < 0.3 else chosen

    a, b = Slot("a", dims(0.7)), Slot("b", dims(0.5))
    b.dims += [loop for loop in loops if loop not in a.dims + b.dims]
    dtype = rng.choice(["", "", "", "acc", "int64", "bool"])
    inputs = [a, b, Slot("c", dims(0.5), dtype, ("Optional",) * (rng.random() < 0.3))]
    outputs = [Slot("y", dims(0.9)), Slot("z", dims(0.5), rng.choice(["", "acc"]))]
    of_state = [loop for loop in loops if loop != "T"]
    for state in "hs" * is_scan:
        if rng.random() < 0.6:
            inputs.append(Slot(state, dims(0.8, of_state), markers=rng.choice([("Initial",), ("Optional", "Initial")])))
        if rng.random() < 0.6:
            outputs.insert(rng.randrange(3), Slot(state, dims(0.8, of_state), markers=("Final",)))
    return Declaration(name, loops, inputs, outputs, is_scan and rng.random() < 0.4)


DECLARATIONS = [_draw_declaration(random.Random(seed), f"drawn{seed}", seed % 2 == 1) for seed in range(24)]
