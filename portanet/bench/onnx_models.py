"""A ResNet as an ONNX graph, with the operators that PyTorch's exporter would give it."""

from typing import Any

from onnx import TensorProto, helper, numpy_helper

from portanet.bench.torch_models import STEM, Layer, Weights, resnet_blocks
from portanet.layout import Shape

_OPSET, _IR_VERSION = 17, 8


def resnet(weights: Weights, shape: Shape) -> bytes:
    """A model from "images" of this shape to their logits."""
    nodes: list[Any] = []

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name := f"value{len(nodes)}"], **attributes))
        return name

    def apply(layer: Layer, x: str) -> str:
        filters = f"{layer.convolution}.weight"
        x = node("Conv", x, filters, strides=[layer.stride] * 2, pads=[weights[filters].shape[-1] // 2] * 4)
        mean, variance, weight, bias = layer.statistics()
        return node("BatchNormalization", x, weight, bias, mean, variance)

    x = node("MaxPool", node("Relu", apply(STEM, "images")), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for (first, *others), shortcut in resnet_blocks(weights):
        y = apply(first, x)
        for layer in others:
            y = apply(layer, node("Relu", y))
        x = node("Relu", node("Add", y, apply(shortcut, x) if shortcut else x))
    logits = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())
