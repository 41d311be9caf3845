"""Models as people write them by hand, large enough for every call to be worth redirecting."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.nn.checks import randomized

WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 32, 2, 128, 6, 96


class Attention(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.qkv, self.out, self.rate = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), rate

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.rate if self.training else 0.0, is_causal=True)
        return F.dropout(self.out(y.transpose(1, 2).flatten(2)), self.rate, self.training)


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.RMSNorm(WIDTH), Attention(rate), nn.RMSNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH), nn.Dropout(rate))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(VOCABULARY, WIDTH), nn.Dropout(rate)
        self.block, self.head = Block(rate), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, targets=None):
        logits = self.head(self.block(self.dropout(self.embedding(tokens))))
        return logits, None if targets is None else self.loss(logits, targets)

    def loss(self, logits, targets):
        return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


def gpt(rate=0.0, cls=GPT):
    return randomized(cls(rate))


def tokens():
    return torch.randint(VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
