"""One layer of `fusedops.nn.GRU` beside `torch.nn.GRU`."""

import functools

from benchmarks import _recurrent

TARGETS = {"train-dense": 2.4, "train-ragged": 12, "infer-dense": 1.8, "infer-stream": 2}
WORKLOADS = [*_recurrent.workloads("GRU", TARGETS, saved=0.75), *_recurrent.gpu_workloads("GRU")]
GROWTH = _recurrent.growth("GRU")
random_shape = functools.partial(_recurrent.random_size, "GRU")
