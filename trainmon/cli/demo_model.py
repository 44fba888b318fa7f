"""The demo's model: a small causal transformer that predicts the next byte."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT, WIDTH, HEADS, LAYERS = 64, 64, 4, 2
VOCABULARY = 256


class ByteTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The mean loss, in nats per byte."""
        logits = self.head(self.blocks(self.tokens(inputs) + self.positions.weight))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def flops_per_token(self) -> int:
        """Forward and backward: the matrix products of the weights, and those of attention."""
        weights = sum(m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))
        return 6 * weights + 12 * LAYERS * WIDTH * CONTEXT


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = torch.add(x, self.merge(attended.transpose(1, 2).flatten(2)))
        return torch.add(x, self.feed_forward(x))
