"""The public calls of a training loop. The built-in loops use nothing else."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch
from tensordict import TensorDict

from rlvlm.algorithm.advantage_inputs import Played
from rlvlm.algorithm.parts import Loss, needs_reference
from rlvlm.algorithm.turns import add_turn_advantages
from rlvlm.algorithm.updates import add_advantages, add_given_advantages
from rlvlm.batch import by_episode, collate, set_tokens
from rlvlm.env.loading import FromPython
from rlvlm.episode import Group
from rlvlm.errors import BadRow, Restarted, Stopped, UserError, require
from rlvlm.rewards.loading import Functions
from rlvlm.seeds import derive_seed
from rlvlm.settings import NO_TRUNCATION, Settings
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.playing.player import PlayOptions
from rlvlm.trainer.run.callbacks import Callback
from rlvlm.trainer.run.run import Given, Run
from rlvlm.trainer.run.steps import Steps
from rlvlm.trainer.session import arguments
from rlvlm.trainer.session.rows import (
    ParsedRow,
    merged,
    prepare_rows,
    read_rows,
    require_room_for_media,
    with_prompts,
)
from rlvlm.trainer.session.sampling import EpisodeChecks, PendingGroups
from rlvlm.trainer.sources.prompts import PreparedPrompt
from rlvlm.trainer.sources.row_source import DrawnRow
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.training.client import TrainingClient

T = TypeVar("T")
#: Dicts, as in a data file.
Rows = Iterable[Mapping[str, Any]]


class Session:
    """A run's workers and its folder, for a training loop of your own.

        with rlvlm.Session(["recipe=quickstart"]) as session:
            for rows in session.batches():
                groups = session.sample(rows)
                session.forward_backward(groups)
                session.log(session.optim_step())

    It takes `rlvlm.train`'s arguments, and needs no `data.train`. It resumes from its folder's
    last checkpoint. A call with a mistake in it raises UserError, and the session can go on.
    """

    _run: Run
    _state: Any
    _is_closed: bool

    def __init__(
        self,
        overrides: Sequence[str] | Mapping[str, Any] = (),
        *,
        train_data: Any = None,
        val_data: Any = None,
        rewards: Functions = None,
        tools: Any = None,
        environment_factory: Any = None,
        agent: Any = None,
        callbacks: Sequence[Callback | str] | None = None,
    ) -> None:
        env = FromPython(tools, environment_factory, agent)
        given = Given(train_data, val_data, rewards, env, callbacks)
        self._open(compose(overrides), given, own_loop=True)

    @classmethod
    def for_built_in_loop(cls, settings: Settings, given: Given) -> Self:
        """It needs `data.train`, and refuses a finished run unless that is only made longer."""
        session = cls.__new__(cls)
        session._open(settings, given, own_loop=False)
        return session

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: Any) -> bool:
        if error is None or isinstance(error, Stopped):
            self.close()
        else:
            self._stop(error)
        return isinstance(error, Stopped)

    # The run

    @property
    def settings(self) -> Settings:
        """All settings, to read, as in `session.settings.rollout.n`."""
        return self._run.settings

    @property
    def folder(self) -> Path:
        return self._run.folder

    @property
    def step(self) -> int:
        """How many steps are done, counting those before a resume."""
        return self._steps.steps_done

    @property
    def total_steps(self) -> int | None:
        """`trainer.steps`, or else the steps that `data.train` is expected to last for, or None."""
        return self._steps.total

    @property
    def finished(self) -> bool:
        is_done = self.total_steps is not None and self.step >= self.total_steps
        return is_done or self._steps.is_stopped

    @property
    def state(self) -> Any:
        """Anything of yours that a checkpoint is to keep. At first it is None.

        What callbacks leave here goes into every checkpoint. But only a loop knows when its own
        state goes with a step, so once a loop has used this, only `save` writes checkpoints.
        """
        self._use_state()
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._use_state()
        self._state = state

    def run(self, loop: Callable[[Self], T]) -> T:
        """Calls `loop(session)`, and again whenever a lost worker sends the session back."""
        while True:
            try:
                self._run_callbacks()
                return loop(self)
            except Restarted:
                continue

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Adds to the last step's metrics. Then it validates and saves, if that is due."""
        with self._recovering(checks_signals=False) as steps:
            steps.log(arguments.checked_metrics(metrics))

    def save(self, state: Any = None) -> None:
        """Writes a checkpoint of the last step. `state` is anything that can be pickled."""
        with self._recovering(checks_signals=False) as steps:
            pickled = arguments.pickled_state(self._state if state is None else state)
            self._run.claim_outputs()
            if state is not None:
                self._use_state()  # So that no checkpoint is written without it first.
            steps.save(pickled)
            if state is not None:
                self._state = state

    def stop(self) -> None:
        """Saves a checkpoint, and ends the run as if the last step had been its last."""
        self._steps.is_stopped = True
        if self.step:
            self.save()

    def close(self) -> None:
        """Validates, saves a checkpoint and `model/`, and ends the workers."""
        while not self._is_closed:
            step = self.step
            try:
                self._cancel_sampling(UserError("The session was closed."))
                with self._recovering():
                    self._run.finish()
                self._is_closed = True
            except BaseException as error:
                if not (isinstance(error, Restarted) and self.step == step):
                    self._stop(error)
                    raise

    # Rows and groups

    def batches(self) -> Iterator[list[DrawnRow]]:
        """Batches of `trainer.prompts_per_step` rows of `data.train`, until it is `finished`."""
        self._run_callbacks()
        while not self.finished and (rows := self.draw()):
            yield rows

    def draw(self, replacing: Sequence[Group] = ()) -> list[DrawnRow]:
        """The next of those batches. It is empty once `trainer.epochs` are used up.

        With `data.weights`, rows that are `replacing` groups come from those groups' entries.
        """
        with self._in_step() as steps, steps.timer.phase("data"):
            if steps.row_source is None:
                raise UserError("data.train is not set, so there are no rows to draw.")
            return wait(steps.row_source.draw(replacing))

    def set_weights(self, weights: Sequence[float]) -> None:
        """Replaces `data.weights` from the next draw on. Checkpoints keep them."""
        with self._recovering() as steps:
            checked = arguments.checked_weights(weights, self.settings)
            if steps.row_source is None:
                raise UserError("data.train is not set, so there is nothing to weigh.")
            steps.row_source.mixture.set_weights(checked)
            if steps.saves_by_itself:  # Or they wait for `save`, and go with the loop's state.
                steps.keep_decisions()

    def count_as_spare(self, groups: Sequence[Group]) -> None:
        """These were sampled only to replace others, and so take up no share of `data.weights`."""
        with self._recovering() as steps:
            if steps.row_source:
                steps.row_source.mixture.count_as_spare(arguments.checked_groups(groups))

    def sample(self, rows: Rows, n: int | None = None, **sampling: Any) -> list[Group]:
        """Gives a played and scored group of `n` episodes for each row.

        `sampling` may change `rollout`'s temperature, top_p, top_k, min_p, max_tokens, stop and
        ignore_eos.
        """
        return self.start_sampling(rows, n, **sampling).result()

    async def sample_async(self, rows: Rows, n: int | None = None, **sampling: Any) -> list[Group]:
        return await self.start_sampling(rows, n, **sampling).result_async()

    def start_sampling(
        self, rows: Rows, n: int | None = None, *, step: int | None = None, **sampling: Any
    ) -> PendingGroups:
        """Like `sample`, but returns at once. The work goes on through later updates.

        `step` is the one that will train on the groups, by default the next.
        """
        with self._in_step() as steps:
            if not steps.roles.has_rollout:
                raise UserError(
                    "Without data.val and a reward, algorithm=sft starts no rollout to sample."
                )
            chosen_sampling = arguments.checked_sampling(self.settings, n, sampling)
            rows = arguments.listed("rows", rows, "dicts")
            parsed_rows = read_rows(rows, self.settings, as_demonstrations=False)
            require_room_for_media(parsed_rows, self.settings, steps.roles)
            # The first time, this finds whether each reward reads strings or message lists.
            self._run.inputs.decide_conventions(lambda: self._trial_groups(parsed_rows))
            step = self.step + 1 if step is None else step
            is_trainable = arguments.is_trainable(chosen_sampling, steps.actor.setup)
            options = PlayOptions(chosen_sampling, steps.step_info(step), for_training=is_trainable)
            seed_parts = self._seed_parts(step, parsed_rows)
            data_position = steps.row_source.claim_position(rows) if steps.row_source else None
            are_drawn = [
                isinstance(prompt, PreparedPrompt) and row.row_source is steps.row_source
                for row, prompt in zip(rows, parsed_rows, strict=True)
            ]

            def on_result(groups: list[Group]) -> None:
                self._episode_checks.check(groups)
                steps.note_used(data_position)
                if is_trainable:
                    steps.note_sampled(groups, are_drawn)

            return PendingGroups(
                steps, parsed_rows, options, seed_parts, self._recovering, on_result, self._pending
            )

    def demonstrate(self, rows: Iterable[Mapping[str, Any] | Rows]) -> list[Group]:
        """Gives a group for each row, whose one episode is the row's own assistant turns.

        A list of rows with one prompt, in place of a row, gives one group with an episode for each.
        """
        with self._in_step() as steps, steps.timer.phase("data"):
            self._require_demonstrations_to_fit(steps)
            items = arguments.listed("rows", rows, "dicts")
            lists = [
                arguments.listed(f"rows[{number}]", item, "dicts")
                if isinstance(item, list | tuple)
                else [item]
                for number, item in enumerate(items)
            ]
            flat = [row for same_prompt in lists for row in same_prompt]
            parsed_rows = read_rows(flat, self.settings, as_demonstrations=True)
            prepared = iter(wait(prepare_rows(parsed_rows, steps.roles)))
            groups = [
                merged([next(prepared).group for _ in same_prompt], number)
                for number, same_prompt in enumerate(lists)
            ]
            steps.note_used(steps.row_source.claim_position(flat) if steps.row_source else None)
            return groups

    # Training

    def log_probs(
        self, groups: Sequence[Group], role: str = "actor", rows: Rows | None = None
    ) -> list[list[torch.Tensor]]:
        """For each group and episode, a tensor with the log-prob of each sampled token.

        `role` is `actor`, `reference` or `teacher`. With `rows`, one for each group, the same
        tokens follow those prompts instead.
        """
        with self._in_step() as steps:
            groups, model = arguments.checked_groups(groups), self._model(steps, role)
            if rows is not None:
                if self.settings.env.has_agent:
                    raise UserError("log_probs takes no rows here: an agent wrote the prompts.")
                rows = arguments.listed("rows", rows, "dicts")
                if len(rows) != len(groups):
                    raise UserError(f"There are {len(rows)} rows for {len(groups)} groups.")
                parsed_rows = read_rows(rows, self.settings, as_demonstrations=False)
                groups = with_prompts(groups, wait(prepare_rows(parsed_rows, steps.roles)))
            batch = collate(groups)
            with steps.timer.phase("log_probs"):
                if role == "actor":
                    values = wait(model.log_probs(batch))
                else:
                    values = wait(model.frozen_log_probs(batch, groups))
            set_tokens(batch, "old_log_probs", values)  # Only in order to split them by episode.
            return [
                [
                    of_episode[torch.from_numpy(episode.sampled_mask)]
                    for episode, of_episode in zip(group.episodes, by_episodes, strict=False)
                ]
                for group, by_episodes in zip(
                    groups, by_episode(batch, "old_log_probs"), strict=True
                )
            ]

    def forward_backward(
        self,
        groups: Sequence[Group],
        loss: str | Callable[..., Any] | None = None,
        aggregation: str | None = None,
    ) -> dict[str, float]:
        """Adds the groups' gradients to those since the last step. Gives this call's `loss`.

        `loss` and `aggregation` replace the settings under `algorithm`. `loss` may be a function,
        and `aggregation` may be `sum`. A mean is over this call's groups alone.
        """
        with self._in_step() as steps:
            is_known = aggregation is None or aggregation in arguments.AGGREGATIONS
            require("aggregation", aggregation, is_known, ", ".join(arguments.AGGREGATIONS))
            loss_override = self._losses.checked(loss)
            groups = arguments.checked_groups(groups)
            batch = self._batch(steps, groups, loss_override)
            with self._run.signals.held(), steps.timer.phase("update"), steps.adding_gradients():
                sums = wait(steps.actor.forward_backward(batch, loss_override, aggregation))
                steps.note_trained(groups, batch)
            return {"loss": sums["loss"]}

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Clips the gradients, steps the optimizer, and gives the step's metrics, with `grad_norm`.

        Without `lr`, the rate follows `actor.lr` and its schedule.
        """
        with self._in_step() as steps:
            if not steps.step_groups:
                raise UserError("optim_step has no gradients. Call forward_backward first.")
            rates = self._rates(steps, lr)
            return steps.run_step(steps.actor.optim_step, rates)

    def update(self, groups: Sequence[Group], lr: float | None = None) -> dict[str, float]:
        """One whole step on the groups: `forward_backward` and then `optim_step`.

        With `algorithm.mini_batches` or `algorithm.epochs`, the step has several of each, and the
        loss clips against the log-probs from before the first.
        """
        with self._in_step() as steps:
            if steps.step_groups:
                raise UserError("update is a whole step, but forward_backward has left gradients.")
            groups = arguments.checked_groups(groups)
            batch = self._batch(steps, groups)
            rates = self._rates(steps, lr)
            with steps.adding_gradients():
                steps.note_trained(groups, batch)
                return steps.run_step(partial(steps.actor.update, batch), rates)

    def _open(self, settings: Settings, given: Given, own_loop: bool) -> None:
        self._is_closed = self._uses_state = False
        self._pending: set[PendingGroups] = set()
        self._losses = arguments.Losses(settings)
        self._run = Run(settings, given, own_loop)
        env = self._run.inputs.env
        takes_seed = env is not None and all(spec.takes_seed for spec in env.catalogue.values())
        self._episode_checks = EpisodeChecks(settings.trainer.prompts_per_step, takes_seed)
        try:
            self._follow_the_run()
        except BaseException as error:
            self._stop(error)
            raise

    def _follow_the_run(self) -> None:
        """After a start or a restart."""
        assert self._run.steps
        #: Kept after the close, so that `step` and `total_steps` still work.
        self._steps = self._run.steps
        self._calls_so_far = Counter[tuple[int, ...]]()
        self._state = self._run.checkpoints.users_state()
        self._steps.callbacks.session = self
        self._steps.callbacks.pickled_state = lambda: arguments.pickled_state(self._state)
        if self._uses_state:
            self._use_state()

    def _use_state(self) -> None:
        if not self._steps.callbacks.are_running:
            self._uses_state, self._steps.saves_by_itself = True, False

    def _run_callbacks(self) -> None:
        """Those that are due from the first validation, or from before a resume."""
        with self._recovering() as steps:
            steps.run_callbacks()

    @contextmanager
    def _recovering(self, checks_signals: bool = True) -> Iterator[Steps]:
        """Surrounds each call. If it loses a worker that can't be replaced, the run restarts."""
        if self._is_closed or self._run.steps is None:
            raise UserError("The session is closed.")
        steps = self._run.steps
        self._run.signals.listen_again()
        if checks_signals:
            self._run.signals.check()
        try:
            yield steps
        except WorkerLost as lost:
            cause = str(lost).partition("\n")[0]
            self._cancel_sampling(
                Restarted(f"The session went back to its last checkpoint: {cause}")
            )
            self._run.restart(lost)
            self._follow_the_run()
            raise Restarted(
                f"{cause}\nThe session is back at step {self.step}, and can go on from there. "
                "session.run(loop) does that by itself, and so does starting the script again."
            ) from lost

    @contextmanager
    def _in_step(self) -> Iterator[Steps]:
        """Surrounds each call that is part of a step."""
        with self._recovering() as steps:
            steps.begin()
            if self._run.storage:
                self._run.storage.check()
            if steps.is_stopped and not (steps.callbacks.are_running or steps.step_groups):
                raise Stopped("The session was stopped, and takes no more steps.")
            yield steps

    def _stop(self, cause: BaseException) -> None:
        if not self._is_closed:
            self._is_closed = True
            try:
                # First, since the actor may need the rollout's GPUs in order to save.
                self._cancel_sampling(UserError("The session was closed."))
            finally:
                self._run.stop(cause)

    def _cancel_sampling(self, error: BaseException) -> None:
        all_pending = [*self._pending]
        for pending in all_pending:  # All at once, since a second Ctrl-C may end the wait below.
            pending.cancel_soon(error)
        for pending in all_pending:
            pending.cancel(error)

    def _seed_parts(
        self, step: int, rows: Sequence[PreparedPrompt | ParsedRow]
    ) -> tuple[int | str, ...]:
        """(step, a hash of any rows given as dicts, how many earlier calls had that step and hash).

        The count gives a repeated call new seeds. A resume sets it back to 0, so calls on other
        rows are counted under their own hash, where they can't shift a step's seeds.
        """
        texts = [parsed.row.messages for parsed in rows if isinstance(parsed, ParsedRow)]
        key = (step, derive_seed(0, ascii(texts))) if texts else (step,)
        self._calls_so_far[key] += 1
        return *key, self._calls_so_far[key] - 1

    def _batch(self, steps: Steps, groups: list[Group], loss: Loss | None = None) -> TensorDict:
        """The groups with their advantages, and the reference's and the teacher's log-probs."""
        algorithm = self.settings.algorithm
        loss_name = loss.name if loss else algorithm.loss
        arguments.require_trainable(groups, steps.actor.setup, loss_name, self.step)
        if groups[0].sampling is None:  # A demonstration's advantage is 1.
            algorithm = replace(algorithm, supervised=True)
        longest, rewards = self.settings.longest_trained, self._run.inputs.scorer.rewards
        played = Played(groups, {reward.name: reward.weight for reward in rewards})
        batch = add_advantages(collate(groups), algorithm, longest, played)
        batch = add_turn_advantages(
            batch, groups, algorithm, longest, self.settings.reward.on_failure
        )
        batch = add_given_advantages(batch, groups, algorithm)
        if uses_reference := needs_reference(algorithm, loss):
            self._model(steps, "reference")
        return wait(steps.roles.with_log_probs(batch, groups, steps.timer, not uses_reference))

    def _rates(self, steps: Steps, lr: float | None) -> dict[str, float]:
        if lr is not None:
            lr = arguments.finite_number("lr", lr)
            require("lr", lr, lr >= 0, "0 or more")
        rates = steps.rates(lr)
        self._run.claim_outputs()
        return rates

    def _model(self, steps: Steps, role: str) -> TrainingClient:
        roles = ("actor", "reference", "teacher")
        require("role", role, role in roles, f"one of {', '.join(roles)}")
        if role == "reference":
            with steps.timer.phase("reference"):
                return wait(steps.roles.reference())
        if role not in steps.roles.clients:
            raise UserError("This session has no teacher. It is started by teacher.path.")
        return cast(TrainingClient, steps.roles.clients[role])

    def _require_demonstrations_to_fit(self, steps: Steps) -> None:
        actor = steps.actor.setup
        if actor.temperature != 1 or actor.truncation != NO_TRUNCATION:
            raise UserError(
                "Demonstrations need the model's plain log-probs, but the actor computes with "
                "rollout's temperature, top_p, top_k and min_p. Leave those at their defaults."
            )
        if self.settings.teacher.path or actor.actor.replay_routing:
            raise UserError("Demonstrations go with neither teacher.path nor actor.replay_routing.")

    def _trial_groups(self, rows: Sequence[PreparedPrompt | ParsedRow]) -> Iterator[Group]:
        """Without `data.train` or `data.val`, rewards are tried on the first rows to sample."""
        for parsed in rows:
            if isinstance(parsed, PreparedPrompt):
                yield parsed.group
                continue
            with suppress(BadRow):  # Sampling it will say so.
                yield replace(self._run.inputs.encoder.encode(parsed.row), full_row=parsed.row)
