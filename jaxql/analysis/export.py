"""Exporting a policy as an ONNX file, for use without jaxql."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxql.errors import JaxqlError, format_exception_line, import_optional
from jaxql.experiment.run import Run
from jaxql.parsing import parse_output_path
from jaxql.storage import files
from jaxql.storage.sources import ResultSource, load_single_result
from jaxql.xla.context import create_context, use_context


def _make_batch_spec(shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(("batch", *shape), dtype)


def _make_input_specs(run: Run) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shape and dtype of each input of the ONNX model, by name and in order."""
    task, input_specs = run.task, {}
    paths = [path for path, _ in jax.tree.leaves_with_path(task.observation_spec.example)]
    for path, array_spec in zip(paths, task.observation_spec.array_specs, strict=True):
        suffix = jax.tree_util.keystr(path, simple=True, separator="_")
        name = f"observation_{suffix}" if suffix else "observation"
        dtype = np.int32 if array_spec.is_index else np.float32
        input_specs[name] = _make_batch_spec(array_spec.shape, dtype)
    if jax.eval_shape(task.get_mask, task.example) is not None:
        input_specs["mask"] = _make_batch_spec((task.num_actions,), np.bool_)
    if (memory := run.agent.blank_memory(1)) is not None:
        input_specs["memory"] = _make_batch_spec(memory.shape[1:], np.float32)
    return input_specs


def export(source: ResultSource, out: str | os.PathLike, run: int = 0) -> Path:
    """Write one run's policy, including its normalization, as an ONNX model. Return the path.

    The inputs are a batch of observations (one input for each array of a structured one), then
    `mask` if actions can be illegal, then `memory` if the policy is recurrent. The outputs are `q`,
    then `action`, as the environment takes it, then `next_memory` if the policy is recurrent.

    Args:
        source: a result or a run directory.
        out: the `.onnx` file to write.
        run: the index of the run.
    """
    path = parse_output_path(out, (".onnx",))
    policy = load_single_result(source).policy(run)
    jax2onnx = import_optional("jax2onnx", "export")
    task = policy.run.task
    with use_context(create_context()):
        input_specs = _make_input_specs(policy.run)
        output_names = ["q", "action"]
        if "memory" in input_specs:
            output_names.append("next_memory")
        # The mask is an input, so that the model contains none of the environment's code.
        policy.run = policy.run._replace(task=task.replace(computes_mask=False))
        host_params = jax.tree.map(np.asarray, policy.params)

        def apply_policy(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            inputs = dict(zip(input_specs, arrays, strict=True))
            mask, memory = inputs.pop("mask", None), inputs.pop("memory", None)
            observations = task.observation_spec.structure.unflatten(list(inputs.values()))
            params = jax.tree.map(jnp.asarray, host_params)
            output = policy.choose_batch(params, observations, mask, memory)
            return output.q, task.action_spec.decode(output.action), *jax.tree.leaves(output.memory)

        try:
            model = jax2onnx.to_onnx(
                apply_policy,
                list(input_specs.values()),
                model_name="policy",
                input_names=list(input_specs),
                output_names=output_names,
            )
        except Exception as error:
            raise JaxqlError(
                f"jax2onnx cannot convert this policy: {format_exception_line(error)}"
            ) from error
    with files.write_atomically(path) as file:
        file.write(model.SerializeToString())
    return path
