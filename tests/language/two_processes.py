"""What each of two processes runs under torchrun: DDP and FSDP2, each stopped by a signal to one and resumed."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from recurra.language import train
from recurra.language.batches import Batches
from recurra.training import Interrupted

loss = Batches.loss


def interrupting(self, model, batch):
    if self.served == 5 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return loss(self, model, batch)


if __name__ == "__main__":
    text, folder, options = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    Batches.loss = interrupting
    dist.init_process_group("gloo")
    for name, extra in {"ddp": {}, "fsdp": {"shard": True, "recompute": True}}.items():
        try:
            train(text, folder / name, accumulate=2, **options | extra)
        except Interrupted:
            if dist.get_rank() == 0:
                sizes = [file.stat().st_size for file in sorted((folder / name).rglob("rank-*/*.safetensors"))]
                (folder / f"{name}.json").write_text(json.dumps(sizes))
            train(text, folder / name, resume=True, device="cpu")
        dist.barrier()
    dist.destroy_process_group()
