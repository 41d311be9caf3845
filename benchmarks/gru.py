"""One layer of `fusedops.nn.GRU` beside `torch.nn.GRU`."""

import functools

from benchmarks import _recurrent

FLOORS = {"train-dense": 1.2, "train-ragged": 1.35, "infer-dense": 1.15}
WORKLOADS = [*_recurrent.workloads("GRU", FLOORS, saved=0.75), *_recurrent.gpu_workloads("GRU")]
GROWTH = _recurrent.growth("GRU")
random_shape = functools.partial(_recurrent.random_size, "GRU")
