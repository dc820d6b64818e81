"""Random steps by three handles on one experiment, against a reference in plain Python."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

import kuji
from kuji.errors import ConflictError
from kuji.experiments.times import SECOND

WINDOW_SECONDS, DEVICES, UNITS = 15, ["phone", "desktop"], [f"u{number}" for number in range(12)]


@dataclass
class ReferenceDecision:
    id: str
    time: int
    unit: str | None
    device: str
    arm: str
    is_cancelled: bool = False
    is_erased: bool = False
    reward: float = 0
    late_reward: float = 0
    events: set = field(default_factory=set)

    @property
    def is_active(self):
        return not (self.is_cancelled or self.is_erased)


class ReferenceExperiment:
    """Each step calls one handle, checks the result and updates the reference."""

    def __init__(self, rng, clock, is_binary):
        self.rng, self.clock, self.is_binary = rng, clock, is_binary
        self.decisions, self.is_live, self.caps = [], {"a": True, "b": True}, {}

    def count_decisions(self):
        return Counter(decision.arm for decision in self.decisions if not decision.is_cancelled)

    def is_closed(self, decision):
        return decision.time + WINDOW_SECONDS * SECOND <= self.clock.now

    def list_unit_decisions(self, unit):
        return [decision for decision in self.decisions if unit and decision.unit == unit]

    def check_choose(self, handle):
        rng = self.rng
        unit, device = rng.choice([*UNITS, *[None] * 8]), rng.choice(DEVICES)
        eligible = rng.choice([None, None, rng.sample(list(self.is_live), 2)])
        allowed_arms = [arm for arm in eligible or self.is_live if self.is_live[arm]]
        arms_below_cap = [
            arm
            for arm in allowed_arms
            if self.caps.get(arm) is None or self.count_decisions()[arm] < self.caps[arm]
        ]
        sticky_ids = [
            decision.id
            for decision in self.list_unit_decisions(unit)[-1:]
            if decision.is_active and decision.arm in allowed_arms
        ]
        if not (sticky_ids or arms_below_cap):
            with pytest.raises(ConflictError):
                handle.choose({"device": device}, eligible, unit=unit)
            return
        actual = handle.choose({"device": device}, eligible, unit=unit)
        if sticky_ids:
            assert [actual.id] == sticky_ids
            return
        assert actual.arm in arms_below_cap
        assert all(decision.id < actual.id for decision in self.decisions)
        self.decisions.append(ReferenceDecision(actual.id, self.clock.now, unit, device, actual.arm))

    def check_reward(self, handle):
        decision = self.rng.choice(self.decisions[-self.rng.choice([5, 100]) :])
        value, event = (1, None) if self.is_binary else (self.rng.randint(1, 9), self.rng.choice("xy"))
        status = handle.reward(decision.id, value, event=event)
        if not decision.is_active or event in decision.events:
            assert status == ("duplicate" if decision.is_active else "unknown")
            return
        is_late = self.clock.now > decision.time + WINDOW_SECONDS * SECOND
        assert status == ("late" if is_late else "counted")
        decision.reward += value
        decision.late_reward += value * is_late
        decision.events.add(event)

    def check_cancel(self, handle):
        decision = self.rng.choice(self.decisions[-self.rng.choice([5, 100]) :])
        expected = "unknown" if decision.is_erased else "duplicate" if decision.is_cancelled else "cancelled"
        assert handle.cancel(decision.id) == expected
        decision.is_cancelled |= not decision.is_erased

    def check_erase(self, handle):
        unit = self.rng.choice(UNITS)
        assert handle.erase(unit) == len(self.list_unit_decisions(unit))
        for decision in self.list_unit_decisions(unit):
            decision.is_erased, decision.unit = True, None

    def toggle_arm(self, handle):
        arm = self.rng.choice("abcd")
        (handle.retire_arm if self.is_live.get(arm) else handle.add_arm)(arm)
        self.is_live[arm] = not self.is_live.get(arm)

    def set_cap(self, handle):
        arm = self.rng.choice(list(self.is_live))
        self.caps[arm] = self.rng.choice([None, self.count_decisions()[arm] + 2])
        handle.set_cap(arm, self.caps[arm])

    def check_model(self, handle):
        device = self.rng.choice(DEVICES)
        matching = [
            decision for decision in self.decisions if decision.is_active and decision.device == device
        ]
        for arm, count, mean in handle.estimates({"device": device}).select("arm", "count", "mean").rows():
            rewards = [
                decision.reward for decision in matching if decision.arm == arm and self.is_closed(decision)
            ]
            assert (count, count * mean) == pytest.approx((len(rewards), sum(rewards)))
        pending_count = sum(
            decision.is_active and not self.is_closed(decision) for decision in self.decisions
        )
        with handle.store.lock_replica() as replica:
            assert replica.runtime._learner.pending_count == handle.status().pending == pending_count
            assert replica.runtime._learner.arms.decision_counts.tolist() == [
                self.count_decisions()[arm] for arm in self.is_live
            ]

    def check_report(self, handle):
        assert get_report_totals(handle.report()) == self.compute_totals()

    def compute_totals(self):
        totals = {}
        for decision in self.decisions:
            if decision.is_active and self.is_closed(decision):
                count, reward = totals.get(decision.arm, (0, 0))
                totals[decision.arm] = count + 1, reward + decision.reward - decision.late_reward
        return totals


def get_report_totals(report):
    return {
        arm: (count, total) for arm, count, total in report.arms["arm", "count", "reward"].rows() if count
    }


STEP_WEIGHTS = {
    "check_choose": 40,
    "check_reward": 25,
    "check_cancel": 8,
    "check_erase": 1.5,
    "toggle_arm": 3,
    "set_cap": 3,
    "check_model": 8,
    "check_report": 2,
    "reopen": 2,
    "wait": 2,
}


@pytest.mark.parametrize(("db", "seed"), [("sqlite", 0), ("postgres", 1)], indirect=["db"])
def test_handles_agree_with_the_reference(db, clock, create_experiment, open_experiment, small_batches, seed):
    rng, is_binary = random.Random(seed), seed % 2 == 0
    settings = {"policy": "epsilon-greedy:epsilon=0.5", "reward": "binary" if is_binary else "amount"}
    handles = [
        create_experiment(db, window=WINDOW_SECONDS, context={"device": str}, **settings),
        open_experiment(db),
        open_experiment(db),
    ]
    reference = ReferenceExperiment(rng, clock, is_binary)
    for step in ["check_choose", *rng.choices(list(STEP_WEIGHTS), list(STEP_WEIGHTS.values()), k=200)]:
        clock.advance(1)
        index = rng.choices(range(3), [6, 3, 1])[0]
        if step == "reopen":
            handles[index].close()
            handles[index] = open_experiment(db)
        elif step == "wait":
            clock.advance(rng.choice([10, 1_000]))
        else:
            getattr(reference, step)(handles[index])
    for handle in handles:
        reference.check_model(handle)
        reference.check_report(handle)
    log = handles[0].log()
    assert log["id"].to_list() == [decision.id for decision in reference.decisions if not decision.is_erased]
    assert get_report_totals(kuji.report(log)) == reference.compute_totals()
