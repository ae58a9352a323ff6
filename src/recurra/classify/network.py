"""The recurrent network that reads a whole sequence."""

import torch
from torch import Tensor, nn

from recurra.nn import Linear, pool, sLSTM


class Network(nn.Module):
    """Overlapping windows, one every `stride` steps, read in both directions by an sLSTM and pooled."""

    def __init__(self, channels: int, outputs: int, hidden_size: int, stride: int, span: int) -> None:
        super().__init__()
        self.stride, self.span = stride, span
        self.embedding = Linear(3 * stride * channels, hidden_size)
        self.recurrent = sLSTM(hidden_size + 1, hidden_size, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.2)
        self.head = Linear(4 * hidden_size + 1, outputs)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Map `x` (B, T, channels), padded with zeros, to (B, outputs)."""
        stride = self.stride
        # In training the windows fall anywhere, so that what is learnt does not hang on where they begin.
        before = stride + (int(torch.randint(stride, ())) - stride // 2 if self.training else 0)
        windows = nn.functional.pad(x, (0, 0, before, 3 * stride - before - 1)).unfold(1, 3 * stride, stride)
        counts = (lengths + stride - 1) // stride
        place = (2 * torch.arange(windows.shape[1], device=x.device) + 1) / counts[:, None] - 1
        embedded = nn.functional.gelu(self.embedding(windows.mT.flatten(2), counts))
        y, _ = self.recurrent(torch.cat([embedded, place[..., None]], 2), lengths=counts)
        pooled = self.dropout(torch.cat([pool(y, counts), pool(y, counts, "max")], 1))
        return self.head(torch.cat([pooled, (lengths / self.span).log()[:, None]], 1))
