"""A case for each shape of step: one stage or two, and a second stage as wide as the first or narrower."""

import pytest

from tests.ops.gru.cases import GRU, LAYER
from tests.ops.lstm.cases import LSTM
from tests.ops.rnn.cases import RNN

CELLS = {
    "paddle": (GRU, {"is_reverse": True}),
    "gru_both_ways": (LAYER, {"packed": True, "directions": 2}),
    "reset_before": (LAYER, {"reset_after": False}),
    "lstm": (LSTM, {"packed": True}),
    "projected_both_ways": (LSTM, {"packed": True, "directions": 2, "projects": True}),
    "rnn": (RNN, {}),
}
each_cell = pytest.mark.parametrize(("case", "options"), CELLS.values(), ids=CELLS.keys())
