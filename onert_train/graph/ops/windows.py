"""The geometry of a convolution or pooling window, from an operator's options."""

from ...kernels.arrays import Array, Shape
from ...kernels.window import Window
from ..limits import MAX_WINDOW_ELEMENTS
from .site import Site


def as_nhwc(array: Array) -> Array:
    """View [lanes,N,H,W,C] as [lanes*N,H,W,C]. A lane is one inference of the model."""
    return array.reshape(-1, *array.shape[-3:])


def sliding_window(site: Site, image: Shape, size: Shape) -> tuple[Window, Shape]:
    """Return the window of this (H, W) `size` over this `image` size, and the output's size.

    The strides, dilations and padding come from the operation's options, which `site` holds.
    """
    site.require(0 < size[0] * size[1] <= MAX_WINDOW_ELEMENTS, f"its window is {size[0]}x{size[1]}")
    strides = site.positive_option("stride_h"), site.positive_option("stride_w")
    dilations = site.positive_option("dilation_h"), site.positive_option("dilation_w")
    same = site.enum_option("padding", "SAME", "VALID") == "SAME"
    outputs, padding_before = [], []
    for length, extent, stride, dilation in zip(image, size, strides, dilations, strict=True):
        dilated_extent = (extent - 1) * dilation + 1
        site.require(
            dilated_extent <= (length + MAX_WINDOW_ELEMENTS if same else length),
            f"its window reaches over {dilated_extent} pixels of an image of {image[0]}x{image[1]}",
        )
        outputs.append(-(-length // stride) if same else (length - dilated_extent) // stride + 1)
        padding_before.append(max(0, (outputs[-1] - 1) * stride + dilated_extent - length) // 2)
    # A stride or dilation that has no effect becomes 1, so that no kernel sees a huge one.
    strides = (strides[0] if outputs[0] > 1 else 1, strides[1] if outputs[1] > 1 else 1)
    dilations = (dilations[0] if size[0] > 1 else 1, dilations[1] if size[1] > 1 else 1)
    return Window(size[0], size[1], *strides, *dilations, *padding_before), tuple(outputs)
