"""Writes timm's pretrained MobileNetV2 as a float TFLite file, with BatchNorm folded in."""

import sys

import timm
import torch

from onert_train import GraphBuilder

MODEL_ID = "mobilenetv2_100.ra_in1k"


def add_convolution(builder: GraphBuilder, x: int, conv, norm) -> int:
    """Add one of timm's convolutions with its BatchNorm and activation."""
    folded = torch.nn.utils.fuse_conv_bn_eval(conv, norm)
    is_depthwise = conv.groups > 1
    weights = folded.weight.permute((1, 2, 3, 0) if is_depthwise else (0, 2, 3, 1))
    stride = conv.stride[0]
    if stride > 1:  # PyTorch pads both sides, where SAME would pad only the end.
        x = builder.op("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]])
    return builder.op(
        "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D",
        x,
        weights.detach().contiguous().numpy(),
        folded.bias.detach().numpy(),
        stride_h=stride,
        stride_w=stride,
        padding="VALID" if stride > 1 else "SAME",
        activation="RELU6" if isinstance(norm.act, torch.nn.ReLU6) else "NONE",
    )


def main() -> None:
    model = timm.create_model(MODEL_ID, pretrained=True).eval()
    builder = GraphBuilder()
    x = add_convolution(builder, builder.input((1, 224, 224, 3)), model.conv_stem, model.bn1)
    for block in (block for stage in model.blocks for block in stage):
        convolutions = [part for part in block.children() if isinstance(part, torch.nn.Conv2d)]
        norms = [part for part in block.children() if isinstance(part, torch.nn.BatchNorm2d)]
        y = x
        for conv, norm in zip(convolutions, norms, strict=True):
            y = add_convolution(builder, y, conv, norm)
        x = builder.op("ADD", x, y) if block.has_skip else y
    x = builder.op("MEAN", add_convolution(builder, x, model.conv_head, model.bn2), [1, 2])
    head = [parameter.detach().numpy() for parameter in model.classifier.parameters()]
    output = builder.op("SOFTMAX", builder.op("FULLY_CONNECTED", x, *head))
    builder.build(output, format="tflite").save(sys.argv[1])


if __name__ == "__main__":
    main()
