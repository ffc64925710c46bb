"""`LocalWorker`: training batches on one device of this process, one short chunk at a time."""

import time
from typing import Any

import jax
import numpy as np
from jax import Device

from jaxql.errors import JaxqlError
from jaxql.experiment.history import BatchProgress, BatchResult, History, Scores
from jaxql.runner import checkpoints
from jaxql.runner.metrics import compute_curves
from jaxql.runner.plan import Plan
from jaxql.runner.program import Carry, Program, Stage
from jaxql.runner.worker import PolicyScores, Worker
from jaxql.storage.checkpoints import Checkpoint
from jaxql.storage.schema import flatten_with_keys
from jaxql.training import KeyStream

CHUNK_SECONDS = 0.25
MAX_CHUNK_GROWTH = 8


class LocalWorker(Worker):
    """The length of a chunk follows the wall clock, but no result depends on it."""

    carry: Carry

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.device = plan, device
        self.evaluation_seconds = 0.0
        self._chunk_rounds: dict[Program, int] = {}

    def _select_batch(self, batch_index: int) -> None:
        self.batch = self.plan.batches[batch_index]
        self.inputs = jax.device_put(self.plan.stack_inputs(self.batch), self.device)
        vars(self).pop("carry", None)  # free it before the next batch allocates its own
        self.batch.program.run.task.dynamics.set_batch_shape(len(self.batch.runs), self.batch.width)

    def _run_stage(self, stage: Stage, *args: object) -> Any:
        """Run a compiled stage, and raise any error that the environment had during it."""
        program = self.batch.program
        function = program.compile_stage(stage, self.batch.width, self.device)
        outputs = jax.block_until_ready(function(self.inputs, *args))
        training_state = vars(self).get("carry") if stage is Stage.EVALUATE else outputs
        program.run.task.dynamics.synchronize(training_state)
        program.run.task.check_errors(outputs)
        return outputs

    def start_batch(self, batch_index: int, checkpoint: Checkpoint | None) -> float:
        self._select_batch(batch_index)
        batch, start_time = self.batch, time.monotonic()
        for stage in Stage:
            batch.program.compile_stage(stage, batch.width, self.device)
        compile_seconds = time.monotonic() - start_time
        if self.plan.initial_params:
            self.carry = self._run_stage(Stage.INIT, self.plan.stack_initial_params(batch))
        else:
            self.carry = self._run_stage(Stage.INIT)
        self._rounds_done = 0
        self._eval_steps = np.zeros((len(batch.runs), 0), np.int64)
        self._eval_returns = np.zeros((len(batch.runs), 0))
        if checkpoint is not None:
            carry = checkpoints.restore_carry(batch, self.carry, checkpoint)
            self.carry = jax.device_put(carry, self.device, may_alias=False)
            self._rounds_done = checkpoint.progress.rounds_done
            self._eval_steps = checkpoint.progress.history.eval_steps
            self._eval_returns = checkpoint.progress.history.eval_returns
        return compile_seconds

    def advance(self, min_seconds: float = 0.0) -> BatchProgress | BatchResult:
        """Train for one chunk, or for as many as take `min_seconds`."""
        deadline = time.monotonic() + min_seconds
        while True:
            self._run_chunk()
            self._run_scheduled_evaluations()
            if self._rounds_done == self.batch.program.round_count:
                return self._finish_batch()
            if time.monotonic() >= deadline:
                return self._get_progress()

    def _run_chunk(self) -> None:
        """Train for about `CHUNK_SECONDS`, but not past the next evaluation."""
        experiment, program, start = self.plan.experiment, self.batch.program, self._rounds_done
        chunk_rounds = self._chunk_rounds.get(program, 1)
        if experiment.episodes and start == 0:
            chunk_rounds = 1  # the previous batch's rate is no guide, as episode lengths vary
        next_evaluation = self._eval_returns.shape[1] + 1
        evaluation_round = -(
            -program.round_count * next_evaluation // max(experiment.eval_points, 1)
        )
        stop = min(start + chunk_rounds, evaluation_round, program.round_count)
        start_time = time.monotonic()
        self.carry = self._run_stage(Stage.ADVANCE, self.carry, program.make_schedule(start, stop))
        rounds_per_second = (stop - start) / max(time.monotonic() - start_time, 1e-6)
        target_rounds = int(rounds_per_second * CHUNK_SECONDS)
        self._chunk_rounds[program] = max(1, min(target_rounds, MAX_CHUNK_GROWTH * chunk_rounds))
        self._rounds_done = stop

    def _run_scheduled_evaluations(self) -> None:
        """Run the evaluations scheduled so far, except the last, which is the final evaluation."""
        eval_points, program = self.plan.experiment.eval_points, self.batch.program
        scheduled_count = min(
            eval_points - 1, self._rounds_done * eval_points // program.round_count
        )
        for number in range(self._eval_returns.shape[1] + 1, scheduled_count + 1):
            stream, params = KeyStream.INTERIM_EVALUATION + number, self.carry.agent_state.params
            scores = self._evaluate_params(params, stream, program.eval_block_size)
            self._record_evaluation(scores.mean_returns)

    def _record_evaluation(self, mean_returns: np.ndarray) -> None:
        steps = self._get_progress().history.log.steps.sum(axis=1, dtype=np.int64)
        self._eval_steps = np.column_stack([self._eval_steps, steps])
        self._eval_returns = np.column_stack([self._eval_returns, mean_returns])

    def _finish_batch(self) -> BatchResult:
        batch, experiment, params = self.batch, self.plan.experiment, self.carry.agent_state.params
        greedy = self._evaluate_params(params, KeyStream.FINAL_EVALUATION, experiment.eval_episodes)
        random = self._evaluate_params(
            params, KeyStream.RANDOM_POLICY, batch.program.eval_block_size
        )
        if experiment.eval_points:
            self._record_evaluation(greedy.mean_returns)
        param_arrays, diverged = batch.fetch_rows(flatten_with_keys(params)), greedy.diverged
        for array in param_arrays.values():
            diverged |= ~np.isfinite(array.reshape(len(batch.runs), -1)).all(axis=1)
        scores = Scores(
            final_returns=greedy.mean_returns,
            diverged=diverged,
            cut_episodes=greedy.cut_episodes,
            random_returns=random.mean_returns,
            reward_range=np.asarray(batch.fetch_rows(self.carry.totals.reward_range)),
        )
        return BatchResult(batch.runs, self._get_progress().history, scores, param_arrays)

    def evaluate_batch(self, batch_index: int) -> PolicyScores:
        self._select_batch(batch_index)
        params, episodes = (
            self.plan.stack_initial_params(self.batch),
            self.plan.experiment.eval_episodes,
        )
        return self._evaluate_params(params, KeyStream.REEVALUATION, episodes)

    def _evaluate_params(self, params: object, stream: int, episodes: int) -> PolicyScores:
        block_size, run_count = self.batch.program.eval_block_size, len(self.batch.runs)
        return_sums, cut_episodes = np.zeros(run_count), np.zeros(run_count, np.int32)
        diverged, start_time = np.zeros(run_count, bool), time.monotonic()
        for block, episodes_done in enumerate(range(0, episodes, block_size)):
            evaluation = self._run_stage(Stage.EVALUATE, params, np.int32(stream), np.int32(block))
            evaluation, remaining = self.batch.fetch_rows(evaluation), episodes - episodes_done
            return_sums += evaluation.returns[:, :remaining].sum(axis=1, dtype=float)
            cut_episodes += evaluation.is_cut[:, :remaining].sum(axis=1)
            diverged |= evaluation.diverged.any(axis=1)
        self.evaluation_seconds += time.monotonic() - start_time
        return PolicyScores(return_sums / episodes, cut_episodes, diverged)

    def _get_progress(self) -> BatchProgress:
        batch, experiment = self.batch, self.plan.experiment
        totals = batch.fetch_rows(self.carry.totals)
        log, metrics = compute_curves(totals, batch.program.metric_names)
        if experiment.episodes and (log.episodes.sum(axis=1) != self._rounds_done).any():
            raise JaxqlError(
                f"{experiment.agent}.step does not play one whole episode when "
                "clock.episodic is set; give a budget in steps, or use rollout.play"
            )
        history = History(log, metrics, self._eval_steps, self._eval_returns)
        return BatchProgress(batch.runs, self._rounds_done, history)

    def make_checkpoint(self) -> Checkpoint:
        return checkpoints.make_checkpoint(self.batch, self.carry, self._get_progress())
