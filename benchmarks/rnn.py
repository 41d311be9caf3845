"""One layer of `fusedops.nn.RNN` beside `torch.nn.RNN`."""

import functools

from benchmarks import _recurrent

WORKLOADS = list(_recurrent.workloads("RNN", {}, saved=1))
GROWTH = _recurrent.growth("RNN")
random_shape = functools.partial(_recurrent.random_size, "RNN")
