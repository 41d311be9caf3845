"""One layer of `fusedops.nn.LSTM` beside `torch.nn.LSTM`."""

import functools

from benchmarks import _recurrent

TARGETS = {"train-dense": 1.3, "train-ragged": 10, "infer-dense": 1.05, "infer-stream": 1.2}
WORKLOADS = [*_recurrent.workloads("LSTM", TARGETS, saved=1), *_recurrent.gpu_workloads("LSTM")]
GROWTH = _recurrent.growth("LSTM")
random_shape = functools.partial(_recurrent.random_size, "LSTM")
