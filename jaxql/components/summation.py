"""Compensated summation, for the returns of long episodes in float32."""

from jax import Array


def kahan_add(total: Array, compensation: Array, addend: Array) -> tuple[Array, Array]:
    """Return `total + addend` and the new `compensation`, its rounding error (Kahan, 1965)."""
    addend = addend + compensation
    new_total = total + addend
    return new_total, addend - (new_total - total)
