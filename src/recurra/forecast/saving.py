"""A fitted model as the config and tensors of a model folder."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from recurra.forecast.blend import Blend
from recurra.forecast.features import Seasons
from recurra.forecast.linear import LinearMember
from recurra.forecast.model import Model
from recurra.forecast.network import build
from recurra.forecast.neural import NeuralMember
from recurra.forecast.panel import Schema
from recurra.tables.timeline import Timeline


def pack(model: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The network is saved even if it is the pretrained one, since a later release may ship another."""
    network, linear = model.neural.network, model.linear
    config = {
        "schema": asdict(model.schema),
        "seasons": model.seasons._asdict(),
        "network": network.config,
        "linear": linear and linear.config,
        "blend": model.blend._asdict(),
    }
    tensors = {f"network.{name}": tensor.half() for name, tensor in network.state_dict().items()}
    return config, tensors | (linear.state_dict(prefix="linear.") if linear else {})


def unpack(config: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    def group(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    linear = config["linear"] and LinearMember(**config["linear"])
    if linear:
        linear.load_state_dict(group("linear."))
    neural = NeuralMember(build(config["network"], group("network.")))
    return Model(unpack_schema(config), Seasons(**config["seasons"]), neural, linear, Blend(**config["blend"]))


def unpack_schema(config: dict[str, Any]) -> Schema:
    """It has the same form in every format so far."""
    return Schema(**config["schema"] | {"timeline": Timeline(**config["schema"]["timeline"])})
