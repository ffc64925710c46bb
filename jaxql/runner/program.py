"""Compiling the functions of `jaxql.training` for a batch of runs, as three XLA programs."""

import enum
import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, Device, lax

from jaxql.errors import JaxqlError, format_exception_line
from jaxql.experiment.config import Experiment
from jaxql.experiment.run import Run
from jaxql.runner.metrics import MetricTotals, select_agent_metrics
from jaxql.training import (
    Evaluation,
    KeyStream,
    Metrics,
    TrainFunction,
    TrainState,
    count_rounds,
    derive_key,
    run_episodes,
)
from jaxql.xla.compilation import OptimizedCompileError, prepare_compilation
from jaxql.xla.context import create_context, use_context
from jaxql.xla.jaxpr import TracedFunction, count_matmul_flops, get_shapes, iter_equations
from jaxql.xla.trees import partition_tree

CURVE_POINTS = 100
HOST_EVAL_BLOCK = 4  # episodes
# Bytes of state below which optimizing `init` takes longer than running it unoptimized.
UNOPTIMIZED_INIT_LIMIT = 2**24
_INT, _SEED = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.uint32)


class Stage(enum.StrEnum):
    """The programs, in the order of compilation. XLA compiles one while Python lowers the next."""

    EVALUATE = enum.auto()
    ADVANCE = enum.auto()
    INIT = enum.auto()


class StageSpec(NamedTuple):
    function: Callable
    args: tuple  # as shapes
    output_shapes: object
    traced: TracedFunction  # the code of one run, which `function` batches


class RunInputs(NamedTuple):
    """What differs between the runs of a program."""

    floats: tuple  # the float hyperparameters and environment parameters
    seed: Any


class Carry(NamedTuple):
    """The state of a batch between calls of `advance`. Runs are on the first axis."""

    agent_state: Any
    totals: MetricTotals


def count_bytes(tree: object) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _has_matmuls(traced: TracedFunction) -> bool:
    return any(count_matmul_flops(equation) for equation, _ in iter_equations(traced.jaxpr))


class Program:
    """The code for all runs that differ only in their `RunInputs`.

    The budget is an argument too, so jobs of different lengths share one compiled program.
    """

    def __init__(self, run: Run, experiment: Experiment, platform: str | None) -> None:
        """`platform` selects the XLA optimizations, and None turns them off."""
        self.run, self.experiment = run, experiment
        self.point_count = experiment.episodes or CURVE_POINTS
        # The episodes in one call of `evaluate`. An evaluation during training is one call.
        self.eval_block_size = min(1024, max(8, math.ceil(experiment.eval_episodes / 8)))
        if run.task.dynamics.is_on_host:
            self.eval_block_size = HOST_EVAL_BLOCK
        self._static_run, floats = partition_tree(run)
        self._input_shapes = RunInputs(get_shapes(floats), _SEED)
        self._compilers: dict[tuple, Callable[[], Callable]] = {}
        self.context = create_context(platform)
        self._traced_init = self._trace("init", self._init_run)
        self.state_shapes = self._traced_init.output_shapes
        if self.context.platform is not None:
            self.context = self.context._replace(is_small=self._is_small())
        if experiment.start is not None:
            self._traced_init = self._trace("warm_start", self._init_run, self.state_shapes.params)

    @functools.cached_property
    def round_count(self) -> int:
        return count_rounds(self.run.agent, self.experiment.steps, self.experiment.episodes)

    @functools.cached_property
    def round_offset(self) -> int:
        """In a warm start, the previous run's budget in rounds of this one."""
        unit = 1 if self.experiment.episodes else self.run.agent.steps_per_round
        return self.experiment.schedule_offset // unit

    def _is_small(self) -> bool:
        """Whether fused kernels gain more than the YNN matmul library, which they exclude."""
        params = self.state_shapes.params
        if count_bytes(params) <= self.run.agent.get_fusion_limit(self.run.task):
            return True

        def act(run: Run, params: object, observations: object) -> object:
            return run.agent.act(run.task, params, observations, run.agent.blank_memory(1))

        observations = get_shapes(self.run.task.example, 1)
        return not _has_matmuls(self._trace("q_values", act, params, observations))

    def _trace(self, method_name: str, function: Callable, *args: object) -> TracedFunction:
        """Trace `function(run, *args)`. A custom agent's error names `method_name`."""

        def call_with_run(inputs: RunInputs, *args: object) -> object:
            run = self._static_run.combine_tree(inputs.floats)._replace(seed=inputs.seed)
            return function(run, *args)

        try:
            with use_context(self.context):
                return TracedFunction(call_with_run, self._input_shapes, *args)
        except Exception as error:
            if isinstance(error, JaxqlError) or not self.experiment.has_custom_agent:
                raise
            raise JaxqlError(
                f"{self.experiment.agent}.{method_name} failed under jax.jit: "
                f"{format_exception_line(error)}"
            ) from error

    def _make_train(
        self, run: Run, round_count: Array | int, offset: Array | None
    ) -> TrainFunction:
        return TrainFunction(
            run.agent,
            run.task,
            round_count,
            is_episodic=self.experiment.episodes is not None,
            round_offset=None if self.experiment.start is None else offset,
        )

    def _init_run(self, run: Run, params: object = None) -> object:
        return self._make_train(run, 1, None).init(run.root_key, params).agent_state

    @functools.cached_property
    def traced_step(self) -> TracedFunction:
        """One round of one run. Its counters stay outside `vmap`, so a `cond` on them is real."""

        def step(
            run: Run, agent_state: object, round_index: Array, round_count: Array, offset: Array
        ) -> tuple[object, Metrics]:
            train = self._make_train(run, round_count, offset)
            state, metrics = train.step(TrainState(agent_state, run.root_key, round_index))
            return state.agent_state, metrics

        return self._trace("step", step, self.state_shapes, _INT, _INT, _INT)

    @functools.cached_property
    def _traced_evaluation(self) -> TracedFunction:
        def evaluate(run: Run, params: object, stream: Array, block: Array) -> Evaluation:
            key = derive_key(run.root_key, stream, block)
            is_random = stream == KeyStream.RANDOM_POLICY.value
            return run_episodes(run.agent, run.task, params, key, self.eval_block_size, is_random)

        return self._trace("q_values", evaluate, self.state_shapes.params, _INT, _INT)

    @functools.cached_property
    def metric_names(self) -> list[str]:
        """The names of the agent's own metrics."""
        _, metrics = self.traced_step.output_shapes
        return list(select_agent_metrics(metrics))

    @functools.cached_property
    def has_matmuls(self) -> bool:
        return _has_matmuls(self.traced_step)

    def _create_totals(self, width: int) -> MetricTotals:
        return MetricTotals.create(width, self.point_count, len(self.metric_names))

    @functools.cached_property
    def carry_shapes(self) -> Carry:
        """The shapes of one run's part of a `Carry`."""
        totals = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], self._create_totals(1)))
        return Carry(self.state_shapes, totals)

    def init(self, inputs: RunInputs, *initial_params: object) -> Carry:
        agent_state = jax.vmap(self._traced_init)(inputs, *initial_params)
        return Carry(agent_state, self._create_totals(len(inputs.seed)))

    def make_schedule(self, start: int, stop: int) -> np.ndarray:
        """Return the argument with which `advance` runs the rounds from `start` to `stop`."""
        return np.array([start, stop, self.round_count, self.round_offset], np.int32)

    def advance(self, inputs: RunInputs, carry: Carry, schedule: Array) -> Carry:
        start, stop, round_count, round_offset = schedule
        rounds_per_point = (round_count - 1) // self.point_count + 1
        step = jax.vmap(self.traced_step, (0, 0, None, None, None))

        def run_round(index: Array, carry: Carry) -> Carry:
            agent_state, metrics = step(inputs, carry.agent_state, index, round_count, round_offset)
            return Carry(agent_state, carry.totals.add(metrics, lax.div(index, rounds_per_point)))

        return lax.fori_loop(start, stop, run_round, carry)

    def evaluate(
        self, inputs: RunInputs, params: object, stream: Array, block: Array
    ) -> Evaluation:
        return jax.vmap(self._traced_evaluation, (0, 0, None, None))(inputs, params, stream, block)

    def get_stage_spec(self, stage: Stage, width: int) -> StageSpec:
        inputs, params = get_shapes((self._input_shapes, self.state_shapes.params), width)
        if stage is Stage.EVALUATE:
            output_shapes = get_shapes(self._traced_evaluation.output_shapes, width)
            return StageSpec(
                self.evaluate, (inputs, params, _INT, _INT), output_shapes, self._traced_evaluation
            )
        carry = get_shapes(self.carry_shapes, width)
        if stage is Stage.ADVANCE:
            args = inputs, carry, get_shapes(_INT, 4)
            return StageSpec(self.advance, args, carry, self.traced_step)
        init_args = (inputs,) if self.experiment.start is None else (inputs, params)
        return StageSpec(self.init, init_args, carry, self._traced_init)

    @functools.cached_property
    def unoptimized(self) -> Program:
        """The same program without XLA optimizations."""
        return Program(self.run, self.experiment, None)

    def compile_stage(self, stage: Stage, width: int, device: Device) -> Callable:
        """Return one stage for one device, compiled on first use."""
        return self.lower_stage(stage, width, device)()

    def lower_stage(self, stage: Stage, width: int, device: Device) -> Callable[[], Callable]:
        """Trace and lower a stage. Calling the result compiles it, which releases the GIL."""
        if (key := (stage, width, device)) in self._compilers:
            return self._compilers[key]
        spec = self.get_stage_spec(stage, width)
        is_small_init = (
            stage is Stage.INIT and count_bytes(spec.output_shapes) < UNOPTIMIZED_INIT_LIMIT
        )

        def compile_unoptimized(error: Exception) -> Callable:
            logging.getLogger("jaxql").warning(
                "note: XLA rejected an optimization, so plain JAX is used: %s",
                format_exception_line(error),
            )
            return self.unoptimized.compile_stage(stage, width, device)

        compile_optimized: Callable[[], Callable]
        try:
            with use_context(self.context):
                compile_optimized = prepare_compilation(
                    spec.function,
                    spec.args,
                    spec.output_shapes,
                    [spec.traced],
                    device,
                    name=(
                        stage.value,
                        self.point_count,
                        self.metric_names,
                        self.traced_step.digest,
                    ),
                    donate=(1,) if stage is Stage.ADVANCE else (),
                    skip_optimization=is_small_init,
                )
        except OptimizedCompileError as error:
            compile_optimized = functools.partial(compile_unoptimized, error)

        @functools.cache
        def compile_lowered() -> Callable:
            try:
                return compile_optimized()
            except OptimizedCompileError as error:
                return compile_unoptimized(error)

        return self._compilers.setdefault(key, compile_lowered)
