"""Window geometry from an operator's options."""

from ...kernels.arrays import Array, Shape
from ...kernels.window import Window
from ..limits import MAX_WINDOW_CELLS
from .site import Site


def images(array: Array) -> Array:
    """The lanes and the file's batch as one axis."""
    return array.reshape(-1, *array.shape[-3:])


def slide(site: Site, image: Shape, size: Shape) -> tuple[Window, Shape]:
    """The window of that size over an image of H x W, and the output's height and width."""
    site.require(0 < size[0] * size[1] <= MAX_WINDOW_CELLS, f"its window is {size[0]}x{size[1]}")
    strides = site.positive("stride_h"), site.positive("stride_w")
    dilations = site.positive("dilation_h"), site.positive("dilation_w")
    same = site.choice("padding", "SAME", "VALID") == "SAME"
    outputs, leading = [], []
    for length, cells, stride, dilation in zip(image, size, strides, dilations, strict=True):
        reach = (cells - 1) * dilation + 1
        site.require(
            reach <= (length + MAX_WINDOW_CELLS if same else length),
            f"its window reaches over {reach} cells of an image of {image[0]}x{image[1]}",
        )
        outputs.append(-(-length // stride) if same else (length - reach) // stride + 1)
        leading.append(max(0, (outputs[-1] - 1) * stride + reach - length) // 2)
    # A stride or dilation that is never taken is 1, so that no kernel meets a huge step.
    strides = (strides[0] if outputs[0] > 1 else 1, strides[1] if outputs[1] > 1 else 1)
    dilations = (dilations[0] if size[0] > 1 else 1, dilations[1] if size[1] > 1 else 1)
    return Window(size[0], size[1], *strides, *dilations, *leading), tuple(outputs)
