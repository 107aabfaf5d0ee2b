"""Small networks in QDQ form, as ONNX Runtime's quantiser writes them."""

import numpy as np
from cli_harness import model, node, noise


class Network:
    """Its scales are round numbers, so one sum in a few hundred is a tie."""

    def __init__(self, channels: int = 16, most: int = 127) -> None:
        self.channels, self.most = channels, most
        self.nodes: list = []
        self.weights = {"zero": np.uint8(128), "scale": np.float32(0.05)}
        self.weights |= {"fine": np.float32(0.004), "none": np.uint8(0)}

    def quantised(self, x: str, units: str = "scale,zero") -> str:
        self.nodes.append(node("QuantizeLinear", f"{x},{units}", f"{x}.q", name=f"{x}.q"))
        self.nodes.append(node("DequantizeLinear", f"{x}.q,{units}", f"{x}.d", name=f"{x}.d"))
        return f"{x}.d"

    def op(self, op: str, inputs: str, name: str, units: str = "scale,zero", **attributes) -> str:
        self.nodes.append(node(op, inputs, name, name=name, **attributes))
        return self.quantised(name, units) if units else name

    def weight(self, name: str, shape: tuple[int, ...], depth: int) -> str:
        bytes_ = np.clip(noise(*shape, seed=len(self.nodes)) * self.most / 2, -self.most, self.most)
        self.weights[f"{name}.w"] = np.int8(bytes_)
        self.weights[f"{name}.s"] = np.float32(1 / (2 * round(self.most * depth**0.5 / 7)))
        self.nodes.append(node("DequantizeLinear", f"{name}.w,{name}.s", f"{name}.filter"))
        return f"{name}.filter"

    def conv(self, x: str, name: str, side: int = 3, units: str = "scale,zero") -> str:
        shape = (self.channels, self.channels, side, side)
        weight = self.weight(name, shape, self.channels * side * side)
        return self.op("Conv", f"{x},{weight}", name, units, pads=[side // 2] * 4)

    def block(self, x: str, name: str, side: int = 3) -> str:
        """A conv and its SiLU, which hold three quantisers."""
        sums = self.conv(x, name, side)
        gate = self.op("Sigmoid", sums, f"{name}/gate", "fine,none")
        return self.op("Mul", f"{sums},{gate}", f"{name}/mul")

    def build(self, output: str, side: int = 16):
        inputs = {"x": noise(1, self.channels, side, side) * 2}
        used = {name for it in self.nodes for name in it.input}
        weights = {name: np.asarray(x) for name, x in self.weights.items() if name in used}
        return model(self.nodes, inputs, weights, outputs=[output]), inputs
