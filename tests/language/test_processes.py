import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import recurra
from recurra.language import train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and Linux's name for the loopback interface")
HERE = Path(__file__).parent


def run(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_run_killed_at_random_moments_ends_with_the_weights_of_an_unbroken_one(book, tmp_path):
    assert int(run(HERE / "killed_runs.py", book, tmp_path)) >= 20
    killed, unbroken = (recurra.load(tmp_path / name).state_dict() for name in ("killed", "unbroken"))
    torch.testing.assert_close(killed, unbroken, rtol=0, atol=0)
    assert sorted(os.listdir(tmp_path / "killed")) == [
        "config.json",
        "metrics.jsonl",
        "model.safetensors",
        "training.json",
    ]


def test_two_processes_reach_the_weights_of_one_with_ddp_and_fsdp2(book, tmp_path):
    # An odd vocabulary shards unevenly, and is tied to the head.
    options = {"dim": 32, "blocks": 2, "ratio": "1:1", "tokenizer": "bpe:281", "dropout": 0, "average": 0.2}
    options |= {"context": 16, "batch_size": 4, "steps": 6, "validations": 3, "device": "cpu"}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run(*launcher, HERE / "two_processes.py", book, tmp_path, json.dumps(options))

    alone = train(book, **options).state_dict()
    for name in ("ddp", "fsdp"):
        torch.testing.assert_close(recurra.load(tmp_path / name).state_dict(), alone, rtol=0, atol=1e-4)
    copied, sharded = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("ddp", "fsdp"))
    assert len(sharded) == 2
    assert max(sharded) < 0.6 * max(copied)
