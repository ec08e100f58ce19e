"""The networks that gpu.py times, in PyTorch and with random weights."""

import torch
from torch import nn

TOKENS, VOCABULARY = 128, 30522


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.LSTM(128, 256, num_layers=2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)[0]


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_shape = (heads, width // heads)
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = [project(x).reshape(-1, TOKENS, *self.head_shape).transpose(1, 2) for project in self.projections]
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.mix(attended))
        return self.second_norm(x + self.feed_forward(x))


class MiniLm(nn.Module):
    """The shape of MiniLM-L6: six layers of width 384 with 12 heads, and the mean over the tokens."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.randn(TOKENS, width))
        self.layers = nn.Sequential(nn.LayerNorm(width), *(EncoderLayer(width, 12) for _ in range(6)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(self.words(tokens) + self.places).mean(1)


def build(name: str) -> nn.Module:
    """The same weights each time."""
    torch.manual_seed(0)
    if name == "resnet50":
        import torchvision

        return torchvision.models.resnet50().eval()
    return {"lstm": Lstm, "minilm": MiniLm}[name]().eval()


def example(name: str, batch: int, dtype: torch.dtype) -> torch.Tensor:
    if name == "minilm":
        return torch.randint(VOCABULARY, (batch, TOKENS))
    return torch.randn(batch, *{"lstm": (50, 128), "resnet50": (3, 224, 224)}[name]).to(dtype)
