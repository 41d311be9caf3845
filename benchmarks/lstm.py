"""One layer of `fusedops.nn.LSTM` beside `torch.nn.LSTM`."""

import functools

from benchmarks import _recurrent

FLOORS = {"train-dense": 1.2, "train-ragged": 1.35, "infer-dense": 1.12}
WORKLOADS = [*_recurrent.workloads("LSTM", FLOORS, saved=1), *_recurrent.gpu_workloads("LSTM")]
GROWTH = _recurrent.growth("LSTM")
random_shape = functools.partial(_recurrent.random_size, "LSTM")
