"""Proves from a jaxpr that an image observation fits in uint8.

MinAtar returns float32 images of zeros and ones. Storing those as uint8 is lossless, and makes
training on Breakout 1.5 times faster.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, Var

from jaxql.envs.spaces import ObservationSpec
from jaxql.xla.jaxpr import TracedFunction, is_prng_key

IMAGE_RANK = 3
_FIRST, _ALL = slice(1), slice(None)
# Primitives whose output only contains elements of these operands.
_DATA_OPERANDS = {
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type", "copy", "reshape"), _FIRST),
    **dict.fromkeys(("dynamic_slice", "rev", "slice", "squeeze", "stop_gradient"), _FIRST),
    **dict.fromkeys(("concatenate", "max", "min", "pad", "stack", "transpose"), _ALL),
    **dict.fromkeys(("scatter", "scatter-max", "scatter-min"), slice(0, 3, 2)),  # not the indices
    "dynamic_update_slice": slice(2),  # not the start indices
    "select_n": slice(1, None),  # not the predicate
}


def _is_uint8_constant(value: object) -> bool:
    return not is_prng_key(value) and bool(np.isin(np.asarray(value), np.arange(256)).all())


def _infer_uint8_outputs(closed_jaxpr: ClosedJaxpr, inputs_fit: Sequence[bool] = ()) -> list[bool]:
    """Return whether each output is provably an integer from 0 to 255.

    `inputs_fit` states the same of each input. By default only their dtypes are known.
    """
    jaxpr = closed_jaxpr.jaxpr
    fits = dict(zip(jaxpr.invars, inputs_fit, strict=False))
    fits.update(zip(jaxpr.constvars, map(_is_uint8_constant, closed_jaxpr.consts), strict=True))

    def fits_uint8(atom: Var | Literal) -> bool:
        if isinstance(atom, Literal):
            return _is_uint8_constant(atom.val)
        return fits.get(atom, False) or str(getattr(atom.aval, "dtype", "")) in ("bool", "uint8")

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "jit":
            operands_fit = list(map(fits_uint8, equation.invars))
            outputs_fit = _infer_uint8_outputs(equation.params["jaxpr"], operands_fit)
            fits.update(zip(equation.outvars, outputs_fit, strict=True))
        elif name in _DATA_OPERANDS:
            fits[equation.outvars[0]] = all(map(fits_uint8, equation.invars[_DATA_OPERANDS[name]]))
    return list(map(fits_uint8, jaxpr.outvars))


def narrow_images_to_uint8(spec: ObservationSpec, *functions: TracedFunction) -> ObservationSpec:
    """Set the dtype of each image to uint8 if that is lossless for all of `functions`.

    The first outputs of each function are the arrays of an observation.
    """
    if all(len(array_spec.shape) != IMAGE_RANK for array_spec in spec.array_specs):
        return spec
    outputs_fit = [_infer_uint8_outputs(function.jaxpr) for function in functions]
    array_specs = list(spec.array_specs)
    for index, array_spec in enumerate(array_specs):
        if len(array_spec.shape) == IMAGE_RANK and all(fits[index] for fits in outputs_fit):
            array_specs[index] = array_spec._replace(dtype="uint8")
    return dataclasses.replace(spec, array_specs=tuple(array_specs))
