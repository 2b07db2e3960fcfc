"""Rewrites of a Program that save time and memory. None of them shows in the written file."""

from dataclasses import dataclass
from functools import partial

from ...kernels.backend import Backend
from ..program import Program
from .adapters import split_adapter
from .attention import absorb_transpose, fuse_attention
from .formulas import fuse_affine, fuse_formula
from .layers import allow_tiles, fold_pad, fuse_into_layer, multiply_codes
from .packed import decode_picked_rows, multiply_packed
from .rewriting import Rewrite, rewritten
from .transposes import sink_transposes

# NumPy loses time by computing attention's weights twice, so it does that only to save much memory.
_LONG_SEQUENCE = 512


@dataclass(frozen=True)
class Passes:
    """Switches for testing; every pass leaves the results as they are, up to rounding."""

    # Of the program.
    decode_rows: bool = True
    cancel_transposes: bool = True
    fold_pads: bool = True
    fuse_formulas: bool = True
    fuse_attention: bool = True
    fuse_layers: bool = True
    split_adapters: bool = True
    multiply_packed: bool = True
    winograd: bool = True
    multiply_codes: bool = True
    # Of the schedule and the arena.
    fuse_gradients: bool = True
    share_views: bool = True
    in_place: bool = True
    reuse_memory: bool = True
    # Of the run.
    prepare_weights: bool = True
    bind_steps: bool = True
    skip_unread_rows: bool = True


def optimize(program: Program, passes: Passes, backend: Backend) -> Program:
    fewest_keys = _LONG_SEQUENCE if backend.name == "numpy" else 0
    rewrites: list[tuple[bool, Rewrite]] = [
        (passes.decode_rows, decode_picked_rows),
        (passes.cancel_transposes, sink_transposes),
        (passes.fold_pads, fold_pad),
        (passes.fuse_formulas, fuse_formula),
        (passes.fuse_attention, partial(fuse_attention, fewest_keys=fewest_keys)),
        (passes.fuse_attention, absorb_transpose),
        (passes.fuse_layers, fuse_into_layer),
        (passes.fuse_formulas, fuse_affine),
        (passes.split_adapters, split_adapter),
        (passes.multiply_packed, multiply_packed),
        (passes.winograd and backend.name == "native", allow_tiles),
        (passes.multiply_codes and backend.has_integer_tile(), multiply_codes),
    ]
    for enabled, rewrite in rewrites:
        program = rewritten(program, rewrite) if enabled else program
    return program
