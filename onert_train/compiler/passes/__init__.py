"""Optimization passes: rewrites of a `Program` that save time and memory.

They change only how the model is computed during training, never the model file that is written.
To add a pass, write a `Rewrite` function (see `rewriting`), give it a switch in `Passes`, and list
it in `optimize`.
"""

from dataclasses import dataclass
from functools import partial

from ...kernels.backend import Backend
from ..program import Program
from .adapters import split_adapter
from .attention import absorb_transpose, fuse_attention
from .formulas import fuse_affine, fuse_formula
from .layers import enable_integer_matmul, enable_winograd, fold_pad, fuse_into_layer
from .packed import decode_selected_rows, multiply_packed
from .rewriting import Rewrite, apply_rewrite
from .transposes import sink_transposes

# Fused attention recomputes its weights in the backward pass. With NumPy that costs time, so it is
# used only for long sequences, where it saves much memory.
_MIN_KEYS_FOR_NUMPY_ATTENTION = 512


@dataclass(frozen=True)
class Passes:
    """A switch for each optimization, for testing. Each changes results only by rounding."""

    # Rewrites of the program.
    decode_rows: bool = True  # Decode only the looked-up rows of a compressed embedding table.
    cancel_transposes: bool = True  # Remove pairs of NCHW/NHWC transposes.
    fold_pads: bool = True  # Merge a Pad into the convolution or pooling after it.
    fuse_formulas: bool = True  # Replace spelled-out norms and activations by single operators.
    fuse_attention: bool = True  # Replace matmul, mask, softmax and matmul by one operator.
    fuse_layers: bool = True  # Merge a bias, residual addition or clamp into the layer before it.
    split_adapters: bool = True  # Compute LoRA as a low-rank branch beside the frozen layer.
    multiply_packed: bool = True  # Multiply by compressed weights without decoding them first.
    winograd: bool = True  # Allow Winograd convolution.
    multiply_codes: bool = True  # Use integer products for frozen 8-bit layers.
    # The backward steps, and the memory of intermediate values.
    fuse_gradients: bool = True  # Merge gradient sums and clamp gradients into backward kernels.
    share_views: bool = True  # Let a reshape share its input's memory.
    in_place: bool = True  # Let a step overwrite an input that is no longer needed.
    reuse_memory: bool = True  # Reuse the memory of values that are no longer needed.
    # Execution.
    prepare_weights: bool = True  # Pack weights for the kernels once per batch.
    bind_steps: bool = True  # Record consecutive kernel calls, and replay them as one.
    skip_unread_rows: bool = True  # Skip the update of embedding rows that were never looked up.


def optimize(program: Program, passes: Passes, backend: Backend) -> Program:
    """Apply the rewrites that are switched on and that pay off on this backend."""
    is_compiled = backend.has_compiled_kernels
    min_attention_keys = 0 if is_compiled else _MIN_KEYS_FOR_NUMPY_ATTENTION
    rewrites: list[tuple[bool, Rewrite]] = [
        (passes.decode_rows, decode_selected_rows),
        (passes.cancel_transposes, sink_transposes),
        (passes.fold_pads, fold_pad),
        (passes.fuse_formulas, fuse_formula),
        (passes.fuse_attention, partial(fuse_attention, min_keys=min_attention_keys)),
        (passes.fuse_attention, absorb_transpose),
        (passes.fuse_layers, fuse_into_layer),
        (passes.fuse_formulas, fuse_affine),
        (passes.split_adapters, split_adapter),
        (passes.multiply_packed, multiply_packed),
        (passes.winograd and is_compiled, enable_winograd),
        (passes.multiply_codes and backend.has_integer_microkernel(), enable_integer_matmul),
    ]
    for is_enabled, rewrite in rewrites:
        if is_enabled:
            program = apply_rewrite(program, rewrite)
    return program
