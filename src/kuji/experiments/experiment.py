"""`Experiment`: decisions that are stored, and rewards that arrive later, in any process."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, Unpack

lazy import polars as pl

from kuji.errors import KujiError
from kuji.experiments.db import catalog
from kuji.experiments.db.address import Address
from kuji.experiments.db.database import Database
from kuji.experiments.db.records import FeedbackStatus
from kuji.experiments.holdout import HoldoutLike
from kuji.experiments.imports import (
    ImportStatus,
    build_import_status,
    build_imports_frame,
    read_import_statuses,
)
from kuji.experiments.lifecycle import create_store, open_store, use_database
from kuji.experiments.metrics import MetricsLike
from kuji.experiments.revisions import build_changes_frame
from kuji.experiments.settings import Settings, read_name
from kuji.experiments.status import Status, read_all_statuses, read_changes, read_status
from kuji.experiments.store import ExperimentStore
from kuji.experiments.times import Duration, Timestamp
from kuji.features.attributes import ArmName
from kuji.features.candidates import CandidatesLike
from kuji.policies import Policy
from kuji.spec import ArmsLike, Cap, ContextLike, SchemaLike, Spec, read_arm
from kuji.validation import convert_value, to_list
lazy from kuji.analysis.report import Report
lazy from kuji.bandit.bandit import Decision, Eligible
lazy from kuji.experiments.commands import messages, update
lazy from kuji.experiments.commands.erase import erase_units
lazy from kuji.experiments.commands.group_commit import execute_command
lazy from kuji.experiments.commands.imports import execute_import
lazy from kuji.experiments.commands.messages import DecisionCommand
lazy from kuji.experiments.commands.undo import undo_import
lazy from kuji.experiments.export import iter_log_pages
lazy from kuji.experiments.ingest.assignment import AssignmentOptions, assign_table
lazy from kuji.experiments.ingest.decision_tables import build_decision_frame, read_decision_rows
lazy from kuji.experiments.ingest.feedback_tables import RewardOptions, read_cancellations, read_rewards
lazy from kuji.experiments.predictions import predict_rewards, predict_shares
lazy from kuji.experiments.reports import build_report
lazy from kuji.tables import ReadOptions, TableLike
lazy from kuji.tables.write import write_table

type Unit = str | int | None


class Experiment:
    """A bandit in a database, shared by any number of threads and processes. Use `create` or `open`.

    An outcome is learned when its decision's `window` closes, and a decision without a reward counts as 0.
    Whatever a call returns is on disk. As a context manager, it calls `close` on exit. It is pickled as
    its name and its database's address, password included.

    Examples:
        ```python
        with kuji.Experiment.create("subject", ["a", "b"], window="2d", db="kuji.db") as experiment:
            decision = experiment.choose(unit="user-17")
            experiment.reward(decision.id)
        ```

    Attributes:
        name: The experiment's name.

    Raises:
        NotFoundError: From any method, if the experiment has been deleted.
        StorageError: From any method, if the database fails. Nothing was acknowledged, so call it again.
        KujiError: From any method, for invalid input, which changes nothing, or for damaged stored settings.
    """

    def __init__(self, store: ExperimentStore, *, owns_database: bool) -> None:
        self.store, self.name, self._owns_database = store, store.record.name, owns_database

    @classmethod
    def create(
        cls,
        name: str,
        arms: ArmsLike | None = None,
        *,
        attributes: SchemaLike | None = None,
        window: Duration | None = None,
        db: Address | Database = None,
        context: ContextLike = None,
        reward: str = "binary",
        minimize: bool = False,
        metrics: MetricsLike = None,
        holdout: HoldoutLike = None,
        policy: str | Policy = "auto",
        caps: Mapping[Any, int] | None = None,
        terms: Iterable[str] | None = None,
        sticky: bool | Duration = True,
        history: TableLike | None = None,
        history_columns: Mapping[str, Any] | None = None,
        seed: int | None = None,
        probabilities: bool = True,
        exist_ok: bool = False,
        on_read: Callable[[str], object] | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> Self:
        """Store a new experiment, and create the database if necessary.

        Args:
            name: Up to 100 letters or digits, with - _ . or spaces inside.
            arms: The arms' names, all text or all integers, or a mapping from each name to its attributes.
                Without it, each request gives its own `candidates`.
            attributes: A mapping from each of the candidates' attributes to `str` (a category), `float` (a
                number) or a vector's length.
            window: Required. How long a reward may take: text such as "10m", a timedelta, or seconds.
            db: A SQLite file's path or a postgresql:// URL. By default `KUJI_DB`, or else kuji.db.
            context: Such a mapping for the context's fields, or if the context is one vector, its length.
            reward: "binary" for rewards of 0 or 1, or "amount".
            minimize: Whether a lower reward is better, as for bounces or costs.
            metrics: Further outcomes to record, which the policy does not learn. Each name maps to options:
                `type` ("binary" by default, or "amount"), `minimize`, and `guardrail`, a bound on the mean.
                An arm that is shown to be on the worse side of a guardrail is stopped.
            holdout: The `share` of units for which the policy does not decide, and the `arm` that they get,
                as in {"arm": "plain", "share": 0.1}. Without an arm, they get an even split.
            policy: A `Policy`, or its text form, such as "thompson:floor=0.05".
            caps: The maximum number of decisions for some arms.
            terms: A regression's exact features, as for `Bandit`.
            sticky: Whether a unit keeps its decision, or the duration for which it does.
            history: Earlier outcomes, as for `Bandit.learn_many`. The model learns them; reports omit them.
            history_columns: The arguments `arm`, `reward`, `count`, `unit` and `cumulative` for `history`.
            seed: With the same seed and calls, the arms that are drawn are the same.
            probabilities: Must be true, because reports need every decision's probability.
            exist_ok: Whether to open an existing experiment that has this name and these settings.
            on_read: Called with one line on how `history` was read.
            **read_options: Options of `read_table` for `history`, such as `where` and `encoding`.

        Returns:
            The open experiment.

        Raises:
            ConflictError: The name is in use, and `exist_ok` is false or the settings differ.
            KujiError: An argument is invalid, or the policy does not support it.
        """
        if window is None:
            raise KujiError(
                "window is required: how long a reward may take, such as 10m (a page) or 2d (an e-mail)"
            )
        if not probabilities:
            raise KujiError("probabilities cannot be left out of an experiment: its verdict needs them")
        spec = Spec.create(
            arms,
            attributes=attributes,
            context=context,
            reward=reward,
            policy=policy,
            caps=caps,
            terms=terms,
            minimize=minimize,
        )
        store = create_store(
            db,
            name,
            Settings.create(spec, window, sticky, seed, metrics, holdout),
            history=history,
            history_columns=history_columns,
            read_options=read_options,
            on_read=on_read,
            exist_ok=exist_ok,
        )
        return cls(store, owns_database=store.database is not db)

    @classmethod
    def open(cls, name: str, db: Address | Database = None) -> Self:
        """Open an existing experiment.

        Args:
            name: Its name.
            db: As for `create`.

        Returns:
            The open experiment.

        Raises:
            NotFoundError: There is no such database or experiment.
            KujiError: An argument is invalid, or the database was written by a newer kuji.
        """
        store = open_store(db, name)
        return cls(store, owns_database=store.database is not db)

    @staticmethod
    def all(db: Address | Database = None) -> list[Status]:
        """List the experiments in a database.

        Args:
            db: As for `create`.

        Returns:
            The status of each, oldest first. One whose settings cannot be read has the state "damaged".

        Raises:
            NotFoundError: There is no such database.
        """
        with use_database(db) as database:
            return read_all_statuses(database)

    @staticmethod
    def delete_by_name(name: str, db: Address | Database = None) -> None:
        """Do what `delete` does, without opening the experiment, which may be damaged.

        Args:
            name: Its name.
            db: As for `create`.

        Raises:
            NotFoundError: There is no such database or experiment.
        """
        with use_database(db) as database:
            catalog.delete_experiment(database, catalog.find_entry(database, read_name(name)).id)

    def choose(
        self,
        context: Any = None,
        eligible: Eligible = None,
        *,
        unit: Unit = None,
        candidates: CandidatesLike | None = None,
        request: str | None = None,
    ) -> Decision:
        """Draw an arm, and store the decision.

        Args:
            context: A dict with a value for each declared field, None where it is missing, or a vector.
            eligible: The arms that may be chosen. By default, all live arms below their caps.
            unit: Whom the decision is for, as text or an integer. A sticky unit keeps its decision.
            candidates: For an experiment without declared arms, a mapping from each item's id to its
                attributes, or if it has no attributes, a list of ids.
            request: An idempotency key: a call that repeats it gets the same decision.

        Returns:
            The decision, with its id, arm and probability.

        Raises:
            ConflictError: The experiment is paused, no arm is eligible, or `request` was used with other
                arguments.
            KujiError: An argument is invalid.
        """
        unit, context, eligible_names = messages.read_decision_row(
            self.store.settings, context, eligible, unit
        )
        command = DecisionCommand([unit], [context], [eligible_names], messages.read_request_digest(request))
        command.candidates = messages.repeat_candidates(self.store.settings, candidates, 1)
        return self._make_decisions(command)[0]

    def rank(
        self,
        slot_count: int,
        context: Any = None,
        eligible: Eligible = None,
        *,
        unit: Unit = None,
        candidates: CandidatesLike | None = None,
        request: str | None = None,
    ) -> list[Decision]:
        """Fill the slots of a page or a list with distinct arms, and store a decision for each.

        The experiment learns how much each slot is seen, and credits each outcome accordingly.

        Args:
            slot_count: The number of slots, up to 100.
            context: As for `choose`.
            eligible: As for `choose`.
            unit: As for `choose`. A sticky unit keeps its ranking while all of it is eligible.
            candidates: As for `choose`.
            request: As for `choose`.

        Returns:
            A decision for each slot, in order. The most seen slot is filled first, and each probability is
            conditional on the slots that were filled before.

        Raises:
            ConflictError: As for `choose`, or the experiment is finished, or its holdout has an arm.
            KujiError: Fewer than `slot_count` arms are eligible, or an argument is invalid.
        """
        settings = self.store.settings
        command = messages.read_ranking_command(settings, slot_count, context, eligible, unit, candidates)
        command.request_digest = messages.read_request_digest(request)
        return self._make_decisions(command)

    def choose_many(
        self,
        rows: TableLike | int,
        context: Any = None,
        eligible: Eligible = None,
        *,
        unit: str | None = None,
        candidates: CandidatesLike | None = None,
        request: str | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> pl.DataFrame:
        """Make a batch of decisions: all of them, or none.

        Args:
            rows: A table or a matrix with a context in each row, or a number of decisions.
            context: With a number of decisions, the context that they share.
            eligible: As for `choose`, for every row.
            unit: The table's column of units. By default "unit", if the table has it.
            candidates: As for `choose`, for every row.
            request: As for `choose`.
            **read_options: Options of `read_table`, such as `where`, `encoding` and `timezone`.

        Returns:
            A frame with the columns `id`, `arm` and `probability`, in the order of the rows.

        Raises:
            ConflictError: As for `choose`, or the eligible arms' caps allow fewer decisions.
            KujiError: A row or an argument is invalid.
        """
        units, contexts = read_decision_rows(rows, context, self.store.settings, unit, read_options)
        command = DecisionCommand(
            units=units,
            contexts=contexts,
            eligible=[messages.read_eligible_names(eligible)] * len(units),
            request_digest=messages.read_request_digest(request),
            candidates=messages.repeat_candidates(self.store.settings, candidates, len(units)),
        )
        return build_decision_frame(command, execute_command(self.store, command))

    def assign(
        self,
        table: TableLike,
        *,
        unit: str | None = None,
        size: int | None = None,
        rest: bool = False,
        eligible: Eligible = None,
        candidates: CandidatesLike | None = None,
        request: str | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> pl.DataFrame:
        """Add a decision to each recipient in a table, or to a wave of them.

        Args:
            table: The recipients, with a column for each context field. A file's text is kept as it is.
            unit: The column of units. By default "unit", or the only column.
            size: Take only this many units, drawn at random among those that have had no decision.
            rest: Take all units that have had no decision.
            eligible: As for `choose`, for every row.
            candidates: As for `choose`, for every row.
            request: As for `choose`. Without it, each call draws a new wave.
            **read_options: Options of `read_table`, such as `where`, `encoding` and `timezone`.

        Returns:
            The selected rows, in order, with the columns `arm`, `probability` and `decision_id` added.

        Raises:
            ConflictError: As for `choose_many`.
            KujiError: A row or an argument is invalid, or both `size` and `rest` are given.
        """
        options = AssignmentOptions(unit, size, rest, eligible, read_options, candidates)
        return assign_table(self.store, table, options, request).frame

    def reward(
        self,
        decision: Decision | str | None = None,
        value: float = ...,  # type: ignore[assignment]
        *,
        unit: Unit = None,
        arm: ArmName | None = None,
        event: str | int | None = None,
        at: Timestamp | None = None,
        metric: str | None = None,
    ) -> FeedbackStatus:
        """Record a reward. Repeating the call is safe.

        Args:
            decision: A decision, or its id.
            value: 0 or 1, by default 1. With `reward="amount"` it is required, and is any finite number.
            unit: In place of `decision`, a unit, whose latest decision gets the reward.
            arm: With `unit`, the arm or candidate that was shown. It is required after a ranking.
            event: A key such as an order's id. A decision's amounts add up when their keys differ.
            at: When the reward happened, as a datetime, ISO 8601 text or Unix seconds. By default now.
            metric: The metric that has this value, under the same rules. By default it is the objective.

        Returns:
            "counted"; "late" if it happened after the window, so that only the model learns it; "duplicate"
            if the decision already has a click, or an amount with this `event`; or "unknown" if there is no
            such decision, or it was cancelled or erased, or made over five minutes after `at`.

        Raises:
            KujiError: An argument is invalid, or not exactly one of `decision` and `unit` is given.
        """
        now = self.store.database.clock.get_current_time()
        reward = messages.read_reward_event(
            self.store.settings, decision, unit, value, event, at, metric, arm, now=now
        )
        return execute_command(self.store, [reward])[0]

    def cancel(
        self, decision: Decision | str | None = None, *, unit: Unit = None, arm: ArmName | None = None
    ) -> FeedbackStatus:
        """Remove a decision that was never shown from the model, the reports and its arm's cap.

        Args:
            decision: A decision, or its id.
            unit: In place of `decision`, a unit, whose latest decision or whole ranking is cancelled.
            arm: With `unit`, cancel only its latest decision that showed this arm or candidate.

        Returns:
            "cancelled"; "duplicate" if it was cancelled before; or "unknown" if there is no such decision, or
            it was erased.

        Raises:
            KujiError: An argument is invalid, or not exactly one of `decision` and `unit` is given.
        """
        return execute_command(self.store, [messages.read_cancellation(decision, unit, arm)])[0]

    def reward_many(
        self,
        table: TableLike,
        *,
        unit: str | None = None,
        id: str | None = None,
        reward: str | None = None,
        event: str | None = None,
        at: str | Literal[False] | None = None,
        value: float | None = None,
        metric: str | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> list[FeedbackStatus]:
        """Import a table of rewards: all of its rows, or none. `undo_import` reverts it.

        Args:
            table: A row for each reward. If no column could be the reward, each row is a click.
            unit: The column of units.
            id: The column of decision ids. Without either, it uses `decision_id`, `unit` or the only column.
            reward: The column of rewards. By default it is inferred from the names.
            event: The column of event keys, as for `reward`.
            at: The column of times, or False. By default it is inferred. A row with no time is not late.
            value: One reward for every row, in place of a column. It is required if nearly everyone clicked.
            metric: As for `reward`. A column with the metric's name is the default of `reward`.
            **read_options: Options of `read_table`, such as `where`, `encoding` and `timezone`.

        Returns:
            For each row, what `reward` would return. In a later version of an imported table, the earlier
            rows stay with the decisions that they had, or stay "unknown", even if their units have new ones.

        Raises:
            KujiError: A row is invalid, or the columns are ambiguous. The message names the row or column.
        """
        options = RewardOptions(unit, id, reward, event, at, value, metric)
        return execute_import(
            self.store, read_rewards(self.store, table, options, read_options).command
        ).statuses

    def cancel_many(
        self,
        table: TableLike,
        *,
        unit: str | None = None,
        id: str | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> list[FeedbackStatus]:
        """Import a table of cancellations: all of its rows, or none. `undo_import` reverts it.

        Args:
            table: A row for each decision.
            unit: As for `reward_many`.
            id: As for `reward_many`.
            **read_options: As for `reward_many`. `where` may also be the name of a column that marks the rows
                to cancel with 1, yes or a date.

        Returns:
            For each selected row, what `cancel` would return.

        Raises:
            KujiError: A row is invalid, or a column suggests that some of the selected rows were shown.
        """
        cancellations = read_cancellations(self.store, table, unit, id, read_options)
        return execute_import(self.store, cancellations.command).statuses

    def list_imports(self) -> pl.DataFrame:
        """List the calls of `reward_many` and `cancel_many`, except repetitions.

        Returns:
            A row for each, oldest first: `id`, `time`, `kind` ("reward" or "cancel"), `source`, `rows`, the
            numbers of rows that were `counted`, `late`, `cancelled`, `duplicate` and `unknown`, and whether
            it is `undone`. An experiment with metrics also has `metric`.
        """
        frame = build_imports_frame(read_import_statuses(self.store))
        return frame if self.store.settings.metrics else frame.drop("metric")

    def undo_import(self, id: int | None = None) -> ImportStatus:
        """Revert an import. The log, the model and the report become what they would be without it.

        Args:
            id: As in `list_imports`. By default, the latest import that is not undone.

        Returns:
            The import's row of `list_imports`, with the columns as attributes.

        Raises:
            NotFoundError: There is no such import.
            ConflictError: It is already undone.
        """
        return build_import_status(undo_import(self.store, convert_value(id, int | None, "id")))

    def shares(
        self, context: Any = None, eligible: Eligible = None, candidates: CandidatesLike | None = None
    ) -> dict[Any, float]:
        """Compute the present traffic allocation, without making a decision.

        Args:
            context: As for `choose`.
            eligible: As for `choose`.
            candidates: As for `choose`.

        Returns:
            Each live arm's probability of being chosen for a new unit, holdout included.

        Raises:
            ConflictError: No arm is eligible.
            KujiError: An argument is invalid.
        """
        return predict_shares(self.store, context, eligible, candidates)

    def estimates(self, context: Any = None, candidates: CandidatesLike | None = None) -> pl.DataFrame:
        """Return the model's estimates for a context and the first slot, with late rewards and history.

        Args:
            context: As for `choose`.
            candidates: As for `choose`.

        Returns:
            A row for each arm: `arm`, its `count` of outcomes, its `mean` reward, and the model's 95%
            interval from `low` to `high`. For a verdict, use `report`.

        Raises:
            KujiError: The context or a candidate is invalid.
        """
        return predict_rewards(self.store, context, candidates)

    @property
    def slot_visibilities(self) -> list[float]:
        """How much each slot of `rank` is seen, relative to the first, as learned so far."""
        with self.store.lock_replica() as replica:
            return replica.runtime.slots.visibilities

    def report(self, *, control: ArmName | None = None, alpha: float = 0.05, final: bool = False) -> Report:
        """Test for a winner among the decisions whose windows have closed.

        The test is sequential, so it may be repeated. It uses stored sums of the whole log, in which a
        ranking counts with its first draw. With candidates, with more than 300 arms, or if a third of the
        outcomes are later draws of rankings, the report is on items and slots instead. That reads the log, of
        a long one only the latest decisions, and `reading` then gives their number. `alpha` is divided
        among those ranges.

        Args:
            control: The arm against which lift is measured.
            alpha: The maximum probability of a false winner.
            final: Whether this is the only look, at a finished test with a fixed split.

        Returns:
            The report on the objective, with `metrics`, `holdout` and `tallies`.

        Raises:
            KujiError: An argument is invalid, or `final` is true for an adaptive split or a report on items.
        """
        return build_report(self.store, None if control is None else str(control), alpha=alpha, final=final)

    def log(self) -> pl.DataFrame:
        """Read the whole log into memory. `export` writes it in pages instead.

        Returns:
            A row for each decision that was not erased, oldest first, with these columns:

            - `id`, `time` in UTC, `unit`, and the context fields.
            - `arm`, and `probability`, the propensity with which it was drawn.
            - `reward`, late parts included. It is null until the window closes, and after a cancellation.
            - `eligible` and `probabilities`: the arms that it could have got and their propensities, as JSON.
            - `late`, whether any of the reward came after the window, and for amounts, `late_reward`.
            - `reward_so_far`, which is also set while the decision is pending.
            - `NAME`, `NAME_late` and `NAME_so_far` for each metric.
            - `slot`, from 1, and `ranking`, the id of the first draw, if there are rankings.
            - `attribute.NAME` for each category or number attribute of the candidates.
            - `holdout` and `minimize`, if they are set.
            - `decision_status`: "pending", "closed", "cancelled", or "finished" after `finish`.
            - `live_arms`, as JSON, if arms were added, retired or stopped.
        """
        return pl.concat(iter_log_pages(self.store))

    def export(self, path: str | os.PathLike[str], *, raw: bool = False) -> int:
        """Write the rows of `log` to a file.

        Args:
            path: Its extension sets the format: .csv, .csv.gz, .tsv, .xlsx, .parquet or .jsonl.
            raw: In CSV, omit the apostrophe before text that a spreadsheet would run as a formula.

        Returns:
            The number of rows.

        Raises:
            KujiError: The extension is unknown, or the file cannot be written.
        """
        return write_table(iter_log_pages(self.store), Path(path).expanduser(), raw=raw)

    def status(self) -> Status:
        """Describe the experiment, without loading its model.

        Returns:
            Its present settings, arms, state and counters.
        """
        self.store.record_stops()
        with self.store.begin_read() as transaction:
            return read_status(self.store.record, transaction)

    def add_arm(
        self, name: ArmName, attributes: Mapping[str, Any] | None = None, *, cap: int | None = None
    ) -> None:
        """Add an arm, or restore a retired one with all that was learned about it.

        Args:
            name: The arm's name, of the same type as the others.
            attributes: Its values for the attributes that the other arms have.
            cap: Its maximum number of decisions.

        Raises:
            ConflictError: The arm is live already, or was retired with other attributes.
            KujiError: An argument is invalid, or the model would exceed a size limit.
        """
        update.add_arm(self.store, read_arm(name, attributes, cap))

    def retire_arm(self, name: ArmName) -> None:
        """Stop choosing an arm. Its decisions still take rewards, and its sticky units get new ones.

        Args:
            name: The arm's name, or a candidate's id. `add_arm` restores it.

        Raises:
            ConflictError: The experiment is finished on this arm, or it is the holdout's.
            KujiError: There is no such arm.
        """
        update.update_state(self.store, lambda state: state.with_updated_arm(name, is_live=False))

    def resume_arm(self, name: ArmName) -> None:
        """Lift a guardrail's stop of an arm. Only its later decisions can stop it again.

        Args:
            name: The arm's name, or a candidate's id.

        Raises:
            ConflictError: The arm is not stopped.
            KujiError: There is no such arm.
        """
        update.resume_arm(self.store, name)

    def update_arm(self, name: ArmName, attributes: Mapping[str, Any]) -> None:
        """Correct an arm's attributes. The model is rebuilt from the log, as if it had always had them.

        Args:
            name: The arm's name.
            attributes: The new values. The arm keeps its other attributes.

        Raises:
            KujiError: There is no such arm, or an attribute is unknown or of the wrong kind.
        """
        update.update_attributes(self.store, name, attributes)

    def update_settings(self, /, **settings: Any) -> None:
        """Change settings for every process: all of them, or none. Sticky units keep their arms.

        Args:
            **settings: `policy`, which then learns from the whole log; `guardrails`, a mapping from some
                metrics to their bounds or None, which may also be written as `metrics` is for `create`; and
                `holdout`, as for `create`, or None to end it.

        Raises:
            KujiError: A value is invalid, or the change would invalidate the log. The message says why.
        """
        update.update_settings(self.store, settings)

    def list_changes(self) -> pl.DataFrame:
        """List the changes of settings, arms and state, and the guardrails' stops.

        Returns:
            A row for each, oldest first: `time`, the number of `decisions` before it, the `setting`, its
            `target` (an arm or a metric), and the `old` and `new` values as text.
        """
        return build_changes_frame(read_changes(self.store))

    def set_cap(self, name: ArmName, cap: int | None) -> None:
        """Limit an arm's total number of decisions. Cancelled ones do not count.

        Args:
            name: The arm's name, or a candidate's id. A candidate's decisions count from its first cap.
            cap: The maximum, or None to remove the limit.

        Raises:
            KujiError: There is no such arm, or `cap` is not a non-negative integer.
        """
        cap = convert_value(cap, Cap | None, "cap")
        update.update_state(self.store, lambda state: state.with_updated_arm(name, cap=cap))

    def pause(self) -> None:
        """Make requests for decisions raise `ConflictError` until `resume`. Rewards still count."""
        update.update_state(self.store, lambda state: state.with_phase("paused"))

    def resume(self) -> None:
        """Let the policy decide again, after `pause` or `finish`."""
        update.update_state(self.store, lambda state: state.with_phase("running"))

    def finish(self, arm: ArmName) -> None:
        """Choose one arm for every unit until `resume`. Those decisions are logged, but reports omit them.

        Args:
            arm: The arm's name. Its cap and the guardrails still apply.

        Raises:
            ConflictError: The arm is retired or stopped, or the experiment has candidates.
            KujiError: There is no such arm.
        """
        self.store.record_stops()
        update.update_state(self.store, lambda state: state.with_phase("finished", arm))

    def erase(self, units: Unit | Iterable[Unit]) -> int:
        """Remove units' names, contexts and rewards from the log, the model and the reports.

        The attributes of a candidate go too, if no other unit was shown it with the same ones.

        Args:
            units: One unit, or several. One call for many is much faster than a call for each.

        Returns:
            The number of their decisions, which still count toward caps.

        Raises:
            KujiError: A unit is neither text nor an integer.
        """
        keys = [messages.read_key(unit, "unit") for unit in to_list(units)]
        return erase_units(self.store, list(filter(None, keys)))

    def rebuild(self) -> None:
        """Recompute the model and the report aggregates from the log alone, for every process."""
        self.store.replace_snapshots(rebuild=True)

    def delete(self) -> None:
        """Remove the experiment and its log permanently."""
        self.store.invalidate_model()
        catalog.delete_experiment(self.store.database, self.store.record.id)

    def close(self) -> None:
        """Save a snapshot that speeds up the next `open`, and disconnect. No data is lost without it."""
        self.store.save_stale_snapshots(is_closing=True)
        if self._owns_database:
            self.store.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Experiment], tuple[object, ...]]:
        return _reopen_experiment, (self.name, self.store.database.address, self.store.record.salt)

    def __repr__(self) -> str:
        return f"<Experiment {self.name!r} in {self.store.database.label}>"

    def _make_decisions(self, command: DecisionCommand) -> list[Decision]:
        batch = execute_command(self.store, command)
        return list(map(Decision, batch.ids, batch.list_arm_names(command), batch.probabilities, strict=True))


def _reopen_experiment(name: str, address: str, salt: int) -> Experiment:
    return Experiment(open_store(address, name, salt=salt), owns_database=True)
