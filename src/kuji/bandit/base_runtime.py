"""`BaseRuntime`: the engine's state, its entry point, and the arms that it chooses among."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kuji.arrays import Flags, Floats, Singles
from kuji.bandit.context_encoder import ContextEncoder
from kuji.bandit.factory import build_learner
from kuji.bandit.rewards import invert_rewards, invert_sums
from kuji.bandit.slots import SlotModel
from kuji.engine import dense
from kuji.engine import dispatcher as opcodes
from kuji.engine.dispatcher import Batch, Dispatcher
from kuji.engine.jit import bind
from kuji.engine.models.pooled import PooledRegression
from kuji.engine.models.regression import Regression
from kuji.engine.pending import PendingDecisions
from kuji.engine.state import State
from kuji.errors import ConflictError, KujiError, build_unknown_name_error
from kuji.features.attributes import ArmName
from kuji.features.candidates import CandidateReader, Candidates
from kuji.features.factorized_layout import FactorizedLayout
from kuji.features.layout import Layout
from kuji.spec import MAX_ARMS, Arm, Spec, read_eligible

type Dispatch = Callable[[int, int, float], tuple[int, int, float]]


class BaseRuntime:
    """The part of `BanditRuntime` that builds the learner, and maps arms' names to its indices."""

    _releases_gil = True  # a refit must not hold up a server's other experiments

    def __init__(
        self, spec: Spec, *, computes_probabilities: bool = True, is_long_lived: bool = True
    ) -> None:
        """Build an untrained learner. Unless it `is_long_lived`, it loads machine code only if it needs it.

        Raises:
            KujiError: The policy does not support the spec, or the spec exceeds a size limit.
        """
        problem = spec.build_problem()
        self.spec, self.computes_probabilities = spec, computes_probabilities
        self.arm_names: list[ArmName] = [arm.name for arm in spec.arms]
        self.added_arms: list[Arm] = []
        self._arm_indices = {name: index for index, name in enumerate(self.arm_names)}
        self.eligible_names: tuple[Any, ...] | None = None  # the last argument of `set_eligible`
        self._learner, self._layout = build_learner(spec, problem)
        self.slots = SlotModel(spec.is_binary)
        self._dispatcher = Dispatcher(
            learner=self._learner,
            pending=PendingDecisions(),
            batch=Batch(),
            computes_probabilities=computes_probabilities,
        )
        dispatch: Dispatch = bind(
            self._dispatcher.dispatch, nogil=self._releases_gil, is_long_lived=is_long_lived
        )
        self._dispatch, self.half_life = dispatch, float(self._learner.half_life)
        model = self._learner.model
        self._base_history_capacity = len(model.history.counts) if isinstance(model, Regression) else 0
        # These callbacks hold no reference to `self`, so that a large model is freed without a GC cycle.
        self._resize_arrays = functools.partial(_resize_arrays, self._dispatcher, self._layout, dispatch)
        _resize_dispatcher(self._dispatcher, self._layout, dispatch)
        self.contexts = ContextEncoder(
            problem,
            self._layout.encoder,
            self._dispatcher.context,
            self._resize_arrays,
            lambda: dispatch(opcodes.CHECK_CONTEXT_IS_FINITE, 0, 0.0)[0] == opcodes.OK,
        )

    def list_compiled_methods(self) -> list[Callable[..., Any]]:
        """Return the entry points that decisions and learning can use."""
        return [self._dispatcher.dispatch, *dense.list_compiled_methods(self._learner.model)]

    @property
    def is_live(self) -> Flags:
        """For each arm, whether it is not retired."""
        return self._learner.arms.is_live.copy()

    @property
    def is_allowed(self) -> Flags:
        """For each arm, whether it is live and included by `set_eligible`, regardless of its cap."""
        return self._learner.arms.is_live & self._learner.arms.is_allowed

    @property
    def remaining_capacities(self) -> Floats:
        """For each arm, the number of further decisions that its cap allows. It may be infinite."""
        return self._learner.arms.caps - self._learner.arms.decision_counts

    def get_arm_index(self, name: Any) -> int:
        """Return an arm's index. Raises `KujiError` for an unknown name."""
        try:
            return self._arm_indices[name]
        except KeyError, TypeError:
            raise build_unknown_name_error("arm", name, self.arm_names) from None

    def add_arms(self, arms: Sequence[Arm], is_added_after_start: Sequence[bool] | None = None) -> None:
        """Append live arms without caps.

        `is_added_after_start` states for every arm whether it gets the wider prior of a late arm. By default
        that is true for those that are added after the first outcome.

        Raises:
            KujiError: The arms' attributes are invalid, or the model would exceed a size limit.
        """
        self._register_arms(arms)
        self._resize_arrays()
        model = self._learner.model
        if is_added_after_start and isinstance(model, PooledRegression):
            model.prior.is_added_after_start[:] = is_added_after_start
            self._dispatch(opcodes.REFIT_EXACTLY, 0, 0.0)

    def update_arms(self, arms: int | slice, *, is_live: Any = None, caps: Any = None) -> None:
        """Set whether these arms are live, and their caps, with infinity for none. None changes nothing."""
        if is_live is not None:
            self._learner.arms.is_live[arms] = is_live
        if caps is not None:
            self._learner.arms.caps[arms] = caps
        self._dispatch(opcodes.UPDATE_ELIGIBLE_ARMS, 0, 0.0)

    def set_eligible(self, eligible: Iterable[Any] | None) -> None:
        """Restrict later decisions to these arm names, or with None, lift the restriction."""
        if eligible is not None:
            eligible = read_eligible(eligible)
        if eligible != self.eligible_names:
            indices = None if eligible is None else list(map(self.get_arm_index, eligible))
            is_allowed = self._learner.arms.is_allowed
            is_allowed.fill(indices is None)
            if indices:
                is_allowed[indices] = True
            self.eligible_names = eligible
            self._dispatch(opcodes.UPDATE_ELIGIBLE_ARMS, 0, 0.0)

    @property
    def candidate_reader(self) -> CandidateReader:
        return self._get_factorized_layout().reader

    def set_candidates(
        self,
        candidates: Candidates,
        eligible: Iterable[Any] | None = None,
        capacities: Mapping[int, float] | None = None,
    ) -> None:
        """Make these the arms, of which those that `eligible` names can be chosen.

        `capacities` has the number of further decisions that are allowed, for the indices that have a limit.
        """
        self._write_items(0, candidates.keys, candidates.values)
        self.arm_names, self.eligible_names = candidates.names, None
        self._dispatch(opcodes.RESET_ARMS, len(candidates.names) if eligible is None else 0, 0.0)
        if eligible is None and not capacities:
            return
        arms = self._learner.arms
        if eligible is not None:
            self._arm_indices = {str(name): index for index, name in enumerate(candidates.names)}
            self.eligible_names = read_eligible(eligible)
            arms.is_allowed[[self.get_arm_index(str(name)) for name in self.eligible_names]] = True
        if capacities:
            arms.caps[list(capacities)] = list(capacities.values())
        self._dispatch(opcodes.UPDATE_ELIGIBLE_ARMS, 0, 0.0)

    def check_slot_count(self, slot_count: int) -> None:
        """Raise `KujiError` unless there is an eligible arm for each slot."""
        if (eligible_count := self._learner.arms.eligible_count) < slot_count:
            self.check_capacity(0)
            noun = "candidates" if self.spec.has_candidates else "arms"
            raise KujiError(f"cannot rank {slot_count} {noun}: only {eligible_count} are eligible")

    def check_capacity(self, decision_count: int) -> None:
        """Raise `ConflictError` if no arm is eligible, or if the caps allow fewer decisions."""
        arms = self._learner.arms
        if arms.eligible_count == 0:
            is_empty = self.eligible_names == ()
            reason = "eligible is empty" if is_empty else "each is retired, at its cap or not in eligible"
            raise ConflictError(f"no arm is eligible: {reason}")
        capacity = self.remaining_capacities[arms.eligible_arms[: arms.eligible_count]].sum()
        if decision_count > capacity:
            raise ConflictError(
                f"requested {decision_count:,} decisions, but `caps` allows only {capacity:,.0f} more "
                "across the eligible arms"
            )

    def count_bytes(self) -> int:
        """Return the size of the learner's arrays, which indicates the cost of its slowest update."""
        return _count_bytes(self._learner)

    def _orient_rewards[T](self, rewards: T) -> T:
        """Convert rewards or means from the caller's terms to the engine's, or back."""
        return invert_rewards(rewards, self.spec.is_binary) if self.spec.minimize else rewards

    def _orient_sums(self, counts: Any, totals: Any, squares: Any) -> tuple[Any, Any]:
        """Convert totals and squares as `_orient_rewards` converts rewards."""
        is_binary = self.spec.is_binary
        return invert_sums(counts, totals, squares, is_binary) if self.spec.minimize else (totals, squares)

    def _get_factorized_layout(self) -> FactorizedLayout:
        assert isinstance(self._layout, FactorizedLayout)
        return self._layout

    def _write_items(self, first_arm: int, keys: Floats, values: Singles) -> None:
        layout = self._get_factorized_layout()
        if layout.reserve_candidates(first_arm + len(keys)):
            self._resize_arrays()
        layout.write_items(first_arm, keys, values)

    def _register_arms(self, arms: Sequence[Arm]) -> None:
        if len(self.arm_names) + len(arms) > MAX_ARMS:
            raise KujiError(f"arms: the limit is {MAX_ARMS:,}, retired ones included")
        self._layout.add_arms({arm.name: arm.attributes for arm in arms})
        self.set_eligible(None)
        for arm in arms:
            self._arm_indices[arm.name] = len(self.arm_names)
            self.arm_names.append(arm.name)
        self.added_arms += arms

    @contextlib.contextmanager
    def _attach_batch(self, **arrays: Any) -> Iterator[None]:
        """Assign arrays to the dispatcher's batch, and release them afterwards."""
        batch = self._dispatcher.batch
        previous = {name: batch.get_view(name) for name in arrays}
        try:
            for name, array in arrays.items():
                setattr(batch, name, array)
            yield
        finally:
            for name, array in previous.items():
                setattr(batch, name, array)


def _count_bytes(state: State) -> int:
    return sum(
        _count_bytes(value) if isinstance(value, State) else getattr(value, "nbytes", 0)
        for value in vars(state).values()
    )


def _resize_arrays(dispatcher: Dispatcher, layout: Layout, dispatch: Dispatch) -> None:
    layout.resize_learner(dispatcher.learner)
    _resize_dispatcher(dispatcher, layout, dispatch)


def _resize_dispatcher(dispatcher: Dispatcher, layout: Layout, dispatch: Dispatch) -> None:
    dispatcher.resize(arms=layout.arm_count, columns=layout.encoder.width)
    dispatch(opcodes.REFIT_AFTER_RESIZE, 0, 0.0)
