"""Drop-in layers on the fused operators."""

from fusedops.nn import functional
from fusedops.nn.feedforward import FeedForward
from fusedops.nn.gate_attention import GateAttention
from fusedops.nn.gated_feedforward import GatedFeedForward
from fusedops.nn.gru import GRU
from fusedops.nn.lstm import LSTM
from fusedops.nn.rnn import RNN
from fusedops.nn.transformer import TransformerDecoderLayer, TransformerEncoderLayer

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "FeedForward",
    "GateAttention",
    "GatedFeedForward",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "functional",
]
