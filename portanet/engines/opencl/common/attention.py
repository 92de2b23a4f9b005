"""The specs that each schedule's attention kernels take."""

from dataclasses import replace
from typing import TypeAlias

from portanet.engines.optional_specs import AttentionDropoutSpec, AttentionGradientSpec, AttentionSpec

AnyAttentionSpec: TypeAlias = AttentionSpec | AttentionGradientSpec | AttentionDropoutSpec


def undropped(spec: AnyAttentionSpec) -> AttentionSpec | AttentionGradientSpec:
    return spec.undropped if isinstance(spec, AttentionDropoutSpec) else spec


def with_lengths(spec: AnyAttentionSpec, length: int) -> AnyAttentionSpec:
    """As if there were so many queries and keys. The strides stay, so its kernels are only fit to be spares."""
    plain = undropped(spec)
    plain = replace(plain, attention=replace(plain.attention, queries=length, keys=length))
    return replace(spec, undropped=plain) if isinstance(spec, AttentionDropoutSpec) else plain
