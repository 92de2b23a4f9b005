"""Whether a kernel can index in 32 bits. GPUs are slow at 64-bit division."""

from itertools import compress
from math import prod

from portanet.engines import optional_specs as optional
from portanet.engines.axis_specs import PoolSpec, ScanSpec, Sliding, SortSpec
from portanet.engines.codegen.products import nests_of
from portanet.engines.scalar import ScalarProgram
from portanet.engines.specs import GatherSpec, KernelSpec, MapSpec, MatmulSpec, ReduceSpec, ScatterSpec
from portanet.layout import Shape, Strides, reach, with_length

_SAFE_IN_32_BITS = 1 << 30  # leaves room for rounding up to whole groups
_MOST_WINDOWS_AT_ONCE = 16  # a ragged last strip of them reaches past the image


def fits_32_bits(spec: KernelSpec) -> bool:
    """Whether `index_t` may be a 32-bit integer in the spec's kernels."""
    return _largest_index(spec) < _SAFE_IN_32_BITS


def _largest_index(spec: KernelSpec) -> int:
    """A bound on the positions and addresses that a spec's kernels compute. No part of a workspace is larger."""
    programs: list[ScalarProgram] = []
    arrays: list[tuple[Shape, Strides]] = []
    match spec:
        case optional.BundleSpec():
            return max(_largest_index(member.spec) for member in spec.members)
        case MapSpec(program) | optional.RowSpec(program):
            programs = [program]
        case optional.GatherMapSpec(program, lookups):
            programs, arrays = [program], [(program.shape, each.indices.strides) for each in lookups]
            farthest = [reach((each.extent, *program.shape), (each.step, *each.source.strides)) for each in lookups]
            arrays.append(((max(farthest) + 1,), (1,)))
        case ReduceSpec(terms=terms, epilogue=epilogue):
            programs = [terms, epilogue]
        case MatmulSpec() | optional.ContractionSpec() | optional.PaddedContractionSpec():
            programs, batch, (rows, depth, columns) = [spec.epilogue], spec.epilogue.shape[:-2], nests_of(spec)
            arrays = [(batch + rows + depth, spec.a.strides), (batch + depth + columns, spec.b.strides)]
            if not isinstance(spec, MatmulSpec):  # windows overlap, so bound addresses and not element counts
                arrays = [((prod(depth),), (1,)), *[((reach(*each) + 1,), (1,)) for each in arrays]]
        case optional.QuantizedMatmulSpec(a, b, length, epilogue):
            programs, (_, height, width) = [epilogue], epilogue.shape
            arrays = [((1, height, length), a.strides), ((1, length, width), b.strides)]
        case optional.AttentionDropoutSpec():
            return _largest_index(spec.undropped)
        case optional.AttentionSpec() | optional.AttentionGradientSpec():
            arrays = _attention_arrays(spec)
        case GatherSpec(shape, axis, extent, indexed, indices, other) | ScatterSpec(
            shape, axis, extent, indexed, indices, other
        ):
            whole = with_length(shape, axis, extent)
            arrays = [(whole, indexed.strides), (shape, indices.strides), (shape, other.strides)]
            if isinstance(spec, ScatterSpec):  # sorting takes four words for each index, and their sums up to one more
                arrays.append(((5 * prod(compress(shape, indices.strides)),), (1,)))
        case optional.CholeskySpec(shape, a, _):
            arrays = [(shape, a.strides)]
        case optional.TriangularSolveSpec(shape, a, b, _):
            arrays = [((shape[0], shape[1], shape[1]), a.strides), (shape, b.strides)]
        case SortSpec(shape, axis, count, _, source, indices, values):
            kept = with_length(shape, axis, count)
            arrays = [(shape, source.strides), (kept, indices.strides), (kept, (values or indices).strides)]
        case ScanSpec(shape, axis, _, include_initial, source, out):
            arrays = [(shape, source.strides), (with_length(shape, axis, shape[axis] + include_initial), out.strides)]
        case PoolSpec(shape, down, across, images, pooled):
            winners = getattr(spec, "winners", None) or pooled
            arrays = [(shape, images.strides), *[(spec.pooled_shape, each.strides) for each in (pooled, winners)]]
            arrays += _spans(down, across)
        case optional.DepthwiseSpec(a, b, shape, down, across, band, epilogue):
            programs, batch = [epilogue], epilogue.shape[:-2]
            places = (shape[0], down.windows, across.windows) if band else (down.taps, across.taps)
            arrays = [(batch + shape, a.strides), ((*batch, *places, shape[-1]), b.strides)]
            arrays += _spans(down, across._replace(windows=across.windows + _MOST_WINDOWS_AT_ONCE))
    arrays += [(program.shape, strides[: len(program.shape)]) for program in programs for strides in program.strides()]
    sizes = [prod(program.shape) for program in programs] + [prod(shape) for shape, _ in arrays]
    return max(sizes + [reach(shape, strides) for shape, strides in arrays])


def _spans(*slidings: Sliding) -> list[tuple[Shape, Strides]]:
    """The places of the taps, with the padding."""
    return [((each.windows + 1, each.taps + 1), (each.stride, each.dilation)) for each in slidings]


def _attention_arrays(spec: optional.AttentionSpec | optional.AttentionGradientSpec) -> list[tuple[Shape, Strides]]:
    """The shape and strides of the matrices. Every other operand is dense, and no larger than one of the shapes."""
    given = spec.attention
    like_out = spec.grad if isinstance(spec, optional.AttentionGradientSpec) else spec.out
    matrices = [
        (given.query, given.queries, given.depth),
        (given.key, given.keys, given.depth),
        (given.value, given.keys, given.value_depth),
        (given.query_start, 1, 1),
        (like_out, given.queries, given.value_depth),
    ]
    if isinstance(spec, optional.AttentionGradientSpec):
        gradients = spec.query_grad, spec.key_grad, spec.value_grad
        matrices += [(each, *like[1:]) for each, like in zip(gradients, matrices, strict=False)]
    arrays = [((*given.batch, rows, columns), each.strides) for each, rows, columns in matrices if each is not None]
    if given.mask is not None:  # nothing counts its broadcast elements
        lengths = zip((*given.batch, given.queries, given.keys), given.mask.strides, strict=True)
        arrays.append((tuple([length if stride else 1 for length, stride in lengths]), given.mask.strides))
    return arrays
