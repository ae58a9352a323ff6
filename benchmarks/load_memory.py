"""Peak memory while loading an xLSTM of a billion parameters: `python -m benchmarks.load_memory`.

transformers writes the checkpoint. It takes 12 GB of temporary disk space, and runs on Linux or macOS.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.memory import peak_bytes

# PyTorch is imported only in child processes, so that this one holds no memory.
SOURCES = {"sharded": "transformers folder, sharded", "pickled.pt": "torch.save file", "ours": "recurra folder"}


def write_checkpoints(folder):
    import torch
    from transformers import xLSTMConfig, xLSTMForCausalLM

    import recurra

    with torch.device("meta"):
        model = xLSTMForCausalLM(xLSTMConfig(hidden_size=2048, num_hidden_layers=16))
    for weight in model.to_empty(device="cpu").parameters():
        weight.data[...] = 0.02 * torch.randn(weight.shape[-1])
    model.save_pretrained(folder / "sharded", max_shard_size="1GB")
    torch.save(model.state_dict(), folder / "pickled.pt")
    del model
    recurra.save(recurra.load(folder / "sharded"), folder / "ours")


def measure(path, dtype):
    import torch

    from recurra.io import load

    before = peak_bytes()
    weights = list(load(path, dtype=getattr(torch, dtype)).parameters())
    for weight in weights:
        weight.detach().max()  # Any page that was merely mapped must count too.
    return sum(weight.numel() for weight in weights), sum(weight.nbytes for weight in weights), before, peak_bytes()


def main():
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        folder = Path(name)
        pool.submit(write_checkpoints, folder).result()
        print("| float32 source | Loaded as | Parameters | Weights | Peak of the process | Peak less imports |")
        print("|---|---|---|---|---|---|")
        for source, label in SOURCES.items():
            for dtype in ("float32", "bfloat16"):
                count, size, before, peak = pool.submit(measure, folder / source, dtype).result()
                cells = [label, dtype, f"{count / 1e9:.2f}B", f"{size / 1e9:.2f} GB"]
                print(f"| {' | '.join(cells)} | {peak / size:.2f}x | {(peak - before) / size:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
