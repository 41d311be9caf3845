"""A spiking neuron as Numba loops, with a surrogate gradient: a fast sigmoid's slope stands for the step's.

potential[t] = decay * potential[t - 1] * (1 - spikes[t - 1]) + current[t]        spikes[t] = potential[t] > 1
"""

import numba
import numpy as np
import torch
from torch import Tensor

import fusedops


@numba.njit
def fire(current: np.ndarray, decay: float, spikes: np.ndarray, potential: np.ndarray) -> None:
    kept = np.zeros(current.shape[1], current.dtype)
    for t in range(current.shape[0]):
        for n in range(current.shape[1]):
            potential[t, n] = decay * kept[n] + current[t, n]
            spikes[t, n] = potential[t, n] > 1
            kept[n] = potential[t, n] * (1 - spikes[t, n])


@numba.njit
def fire_grad(potential: np.ndarray, grad_spikes: np.ndarray, decay: float, grad_current: np.ndarray) -> None:
    grad_kept = np.zeros(potential.shape[1], potential.dtype)
    for t in range(potential.shape[0] - 1, -1, -1):
        for n in range(potential.shape[1]):
            value = potential[t, n]
            slope = 1 / (1 + abs(value - 1)) ** 2
            grad_current[t, n] = slope * (grad_spikes[t, n] - grad_kept[n] * value) + grad_kept[n] * (value <= 1)
            grad_kept[n] = decay * grad_current[t, n]


def forward(current: Tensor, decay: float) -> tuple[Tensor, Tensor]:
    spikes, potential = torch.empty_like(current), torch.empty_like(current)
    fire(current.numpy(), decay, spikes.numpy(), potential.numpy())
    return spikes, potential


def backward(potential: Tensor, grad_spikes: Tensor, decay: float) -> Tensor:
    grad_current = torch.empty_like(potential)
    fire_grad(potential.numpy(), grad_spikes.numpy(), decay, grad_current.numpy())
    return grad_current


neuron = fusedops.define(
    "numba_example::neuron",
    inputs=["current: [T, N]"],
    outputs=["spikes: [T, N]", "Saved(potential: [T, N])"],
    attrs=["decay: double = 0.9"],
    cpu=forward,
    grad={
        "inputs": ["potential", "Grad(spikes)"],
        "outputs": ["Grad(current)"],
        "attrs": ["decay: double"],
        "cpu": backward,
    },
)


def reference(current: Tensor, decay: float = 0.9) -> Tensor:
    kept, spikes = 0.0, []
    for step in current.unbind():
        potential = decay * kept + step
        smooth = (potential - 1) / (1 + (potential - 1).abs())
        spikes.append((potential > 1) + (smooth - smooth.detach()))
        kept = potential * (1 - spikes[-1])
    return torch.stack(spikes)


# Finite differences see a step, whose slope is 0, so the gradient is held to the reference's.
fusedops.testing.check_op(neuron, torch.rand(6, 3), reference=reference, reference_gradients=True)
print(fusedops.testing.time_op(neuron, torch.rand(100, 256), reference=reference, with_compiled=False))
