import json
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from recurra import storage
from recurra.errors import InputError


def save_version(folder, version, size=4):
    """Every part of the model states its version, and the side file's name differs between versions."""
    files = {"side.txt": str(version).encode(), f"only{version}.txt": b""}
    storage.write(folder, "Thing", {"version": version}, {"w": torch.full((size,), float(version))}, files)


def whole_version(folder):
    saved = storage.read(folder)
    version = saved.config["version"]
    assert saved.tensors["w"].eq(version).all()
    assert saved.files == {"side.txt": str(version).encode(), f"only{version}.txt": b""}
    return version


def names(folder):
    return {path.name for path in folder.iterdir()}


@contextmanager
def disk_full_after(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_tensors_of_any_layout_and_dtype_come_back_with_their_ties(tmp_path):
    base = torch.randn(4, 6)
    tensors = {"row": base[1], "a": base, "b": base.detach(), "turned": base.T, "half": base.bfloat16()}
    tensors |= {"count": torch.tensor(3), "none": torch.zeros(0, 2), "none2": torch.zeros(0, 2)}
    storage.write(tmp_path / "new" / "model", "Thing", {"name": "ξ"}, tensors)
    saved = storage.read(tmp_path / "new" / "model", "Thing")
    assert saved.config == {"name": "ξ"}
    torch.testing.assert_close(saved.tensors, tensors, rtol=0, atol=0)
    assert saved.tensors["a"] is saved.tensors["b"]
    converted = storage.read(tmp_path / "new" / "model", dtype=torch.float64).tensors
    assert (converted["half"].dtype, converted["count"].dtype) == (torch.float64, torch.int64)


def test_saving_again_replaces_the_model_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save_version(tmp_path, 1)
    save_version(tmp_path, 2)
    assert whole_version(tmp_path) == 2
    assert names(tmp_path) == {"config.json", "model.safetensors", "side.txt", "only2.txt", "notes.txt"}
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "notes.txt").stat().st_mode


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "side.txt"])
def test_a_file_of_the_users_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"overwrite .*{name}"):
        save_version(tmp_path, 1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "{}"}


def test_a_crash_at_any_moment_leaves_a_whole_model(tmp_path, monkeypatch):
    folder, crashes = tmp_path / "model", []
    save_version(folder, 1)

    def copying_first(operation):
        def run(*args, **kwargs):
            crashes.append(shutil.copytree(folder, tmp_path / str(len(crashes))))
            return operation(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in ["fsync", "rename", "replace", "unlink", "rmdir"]:
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save_version(folder, 2)
    versions = [whole_version(crashed) for crashed in crashes]
    assert versions == sorted(versions) and set(versions) == {1, 2}
    for crashed in crashes:
        save_version(crashed, 3)
        assert whole_version(crashed) == 3
        assert names(crashed) == {"config.json", "model.safetensors", "side.txt", "only3.txt"}


def test_a_full_disk_leaves_the_earlier_model(tmp_path):
    save_version(tmp_path, 1)
    before = names(tmp_path)
    with pytest.raises(InputError, match="cannot save"), disk_full_after(2**20):
        save_version(tmp_path, 2, size=2**19)
    assert (whole_version(tmp_path), names(tmp_path)) == (1, before)


def test_saves_and_loads_at_the_same_time_see_whole_models(tmp_path):
    def save_and_load(version):
        save_version(tmp_path, version)
        return whole_version(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(16))) <= set(range(16))


def test_loaded_tensors_outlive_their_file(tmp_path):
    save_version(tmp_path, 1, size=10_000)
    saved = storage.read(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert saved.tensors["w"].sum() == 10_000


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 20, -3])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    save_version(tmp_path, 1)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        storage.read(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "side.txt"])
def test_a_missing_file_is_named(tmp_path, name):
    save_version(tmp_path, 1)
    (tmp_path / name).unlink()
    with pytest.raises(InputError, match=name):
        storage.read(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "version 99.*upgrade"),
        ({"format": "other"}, "not written by recurra"),
        ({"kind": "Other"}, "Other, not a Thing"),
        ({"config": None}, "'config' is missing"),
        ({"files": ["../side.txt"]}, "own folder"),
    ],
)
def test_a_config_that_cannot_be_used_is_explained(tmp_path, change, message):
    save_version(tmp_path, 1)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        storage.read(tmp_path, "Thing")


def test_a_single_file_is_replaced_only_on_success(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), storage.replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    with storage.replacing(path) as scratch:
        scratch.write_text("new")
    assert (path.read_text(), names(tmp_path)) == ("new", {"out.csv"})
