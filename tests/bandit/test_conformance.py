"""Faults that users of bandit tools have met, tried on every policy."""

import copy
import math
import multiprocessing
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kuji
from kuji import Bandit, KujiError

ABC = ["a", "b", "c"]
ADS = kuji.combinations(design=["x", "y"], font=["p", "q"])


def build_counts(**arms):
    return {
        "arm": list(arms),
        "reward": [r for r, _ in arms.values()],
        "count": [n for _, n in arms.values()],
    }


def compute_share(log, arm):
    return np.mean([decision.arm == arm for _, decision in log])


@pytest.mark.parametrize("probabilities", [True, False])
@pytest.mark.parametrize("arms", [ABC, ABC[::-1]])
def test_new_arms_share_traffic_evenly(policy, arms, probabilities):
    bandit = Bandit(arms, policy=policy, seed=1, probabilities=probabilities)
    chosen = Counter(bandit.choose().arm for _ in range(3_000))
    assert chosen == pytest.approx(dict.fromkeys(ABC, 1_000), abs=120)


@pytest.mark.parametrize("policy", ["ucb", "linucb"])
def test_pending_decisions_narrow_the_bonus(policy):
    bandit = Bandit([*ABC, "d"], policy=policy, seed=1)
    bandit.learn_many(build_counts(a=(3, 10), b=(2, 10), c=(2, 10), d=(2, 10)))
    chosen = Counter(bandit.choose().arm for _ in range(2_000))
    assert min(chosen[arm] for arm in "bcd") > 100


@pytest.mark.parametrize("arms", [list(ADS), ADS])
@pytest.mark.parametrize("probabilities", [True, False])
def test_a_batch_draws_for_each_person(contextual_policy, arms, probabilities):
    bandit = Bandit(arms, context={"who": str}, policy=contextual_policy, seed=1, probabilities=probabilities)
    chosen = Counter(bandit.choose_many({"who": ["same"] * 1_000})["arm"])
    assert chosen == pytest.approx(dict.fromkeys(ADS, 250), abs=70)


def test_a_better_arm_added_later_takes_the_lead(adaptive_policy, play_rounds):
    rates = {"a": 0.05, "b": 0.055, "c": 0.3}
    bandit = Bandit(["a", "b"], policy=adaptive_policy, seed=1)
    play_rounds(bandit, 2_000, lambda arm, _: rates[arm])
    before = bandit.estimates()
    bandit.add_arm("c")
    assert bandit.estimates()["count"].to_list() == [*before["count"], 0]
    assert bandit.estimates()["mean"][:2].to_list() == pytest.approx(before["mean"].to_list(), abs=0.005)
    assert compute_share(play_rounds(bandit, 5_000, lambda arm, _: rates[arm], seed=1), "c") > 0.8


def test_history_for_one_arm_alone_leaves_all_finite(policy):
    bandit = Bandit(ABC, policy=policy, seed=1)
    bandit.learn_many({"arm": ["b"] * 20, "reward": [0] * 20})
    assert np.isfinite(bandit.estimates().drop("arm").to_numpy()).all()
    assert sum(bandit.shares().values()) == pytest.approx(1)
    assert 0 < bandit.choose().probability <= 1


def test_the_way_history_is_loaded_does_not_matter(policy):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(
        {"arm": rng.choice(ABC, 600), "reward": rng.random(600) < 0.3, "who": rng.choice(list("xy"), 600)}
    )
    fields, context = {"who": str}, {"who": "x"}
    if kuji.policies.parse_policy(policy).uses_terms:
        rows = rows.with_columns(age=rng.integers(20, 30, 600))
        fields, context = fields | {"age": float}, context | {"age": 22}
    summed = rows.group_by("arm", *fields).agg(pl.sum("reward"), count=pl.len())
    results = []
    for batches in [rows], [rows[:100], rows[100:]], [rows.sort("arm", "reward")], [summed]:
        bandit = Bandit(ABC, context=fields, policy=policy)
        for batch in batches:
            bandit.learn_many(batch)
        results.append(bandit.estimates(context))
    for result in results[1:]:
        assert_frame_equal(result, results[0], rel_tol=1e-4)


def test_bad_input_is_refused_and_nothing_is_learned(policy):
    bandit = Bandit(ABC, context={"who": str}, policy=policy, seed=1)
    decision = bandit.choose({"who": "x"})
    twin = copy.deepcopy(bandit)
    good = {"arm": "a", "reward": 1, "who": "new"}
    for reward in (math.nan, math.inf, "lots", None, 5, -1, 0.5):
        with pytest.raises(KujiError, match="reward"):
            bandit.learn(decision, reward)
        with pytest.raises(KujiError, match="row 2, column 'reward'"):
            bandit.learn_many([good, good | {"reward": reward}])
    with pytest.raises(KujiError, match="row 2, column 'arm': 'z'"):
        bandit.learn_many([good, good | {"arm": "z"}])
    with pytest.raises(KujiError, match="unknown arm 'z'"):
        bandit.choose({"who": "x"}, eligible=["a", "z"])
    with pytest.raises(KujiError, match="'woh': did you mean 'who'"):
        bandit.choose({"woh": "x"})
    assert bandit.choose_many(50, {"who": "x"}).equals(twin.choose_many(50, {"who": "x"}))
    assert bandit.estimates({"who": "new"})["count"].sum() == 0
    bandit.learn(decision, 1)


@pytest.mark.parametrize("number", [math.nan, math.inf, "ten"])
def test_bad_numbers_are_refused(regression_policy, number):
    named, vectors = (
        Bandit(ABC, context={"age": float}, policy=regression_policy),
        Bandit(ABC, context=2, policy=regression_policy),
    )
    with pytest.raises(KujiError, match="age"):
        named.choose({"age": number})
    with pytest.raises(KujiError, match="row 2, column 'age'"):
        named.learn_many({"arm": ["a", "b"], "reward": [0, 1], "age": [1.0, number]})
    with pytest.raises(KujiError, match=r"context\[1\]"):
        vectors.choose([1.0, number])
    with pytest.raises(KujiError, match="a vector of 2 numbers"):
        vectors.choose(np.zeros(3))
    assert named.estimates({"age": None})["count"].sum() == named.pending == vectors.pending == 0


def test_the_currency_does_not_matter(amount_policy, play_rounds, scale_size):
    logs = [
        play_rounds(
            Bandit(["a", "b"], reward="amount", policy=amount_policy, seed=1),
            scale_size(3_000, 1_000),
            lambda arm, _: 0.2 if arm == "a" else 0.1,
            amount=amount,
        )
        for amount in (0.02, 1, 2_000)
    ]
    shares = [compute_share(log, "a") for log in logs]
    assert min(shares) > 0.7
    assert np.ptp(shares) < 0.03


def get_rate_by_age(arm, context, unit=1):
    return 0.6 if (arm == "a") == (context["age"] > 40 * unit) else 0.1


def compute_best_arm_rate(log, unit=1):
    return np.mean([get_rate_by_age(decision.arm, context, unit) == 0.6 for context, decision in log[-500:]])


def test_a_numbers_unit_does_not_matter(regression_policy, play_rounds):
    def measure_best_arm_rate(unit):
        bandit = Bandit(["a", "b"], context={"age": float}, policy=regression_policy, seed=1)
        return compute_best_arm_rate(
            play_rounds(
                bandit,
                2_000,
                lambda arm, context: get_rate_by_age(arm, context, unit),
                lambda rng: {"age": rng.uniform(20, 60) * unit},
            ),
            unit,
        )

    years, seconds = measure_best_arm_rate(1), measure_best_arm_rate(3.2e7)
    assert years > 0.88
    assert seconds == pytest.approx(years, abs=0.02)


@pytest.mark.parametrize("before", [0, 300])
def test_a_few_outliers_do_no_lasting_harm(regression_policy, play_rounds, before):
    bandit = Bandit(["a", "b"], context={"age": float}, policy=regression_policy, seed=1)
    play_rounds(bandit, before, get_rate_by_age, lambda rng: {"age": rng.uniform(20, 60)})
    play_rounds(bandit, 5, lambda *_: 0.3, lambda _: {"age": 1e9})
    assert (
        compute_best_arm_rate(
            play_rounds(bandit, 2_000, get_rate_by_age, lambda rng: {"age": rng.uniform(20, 60)}, seed=2)
        )
        > 0.85
    )


def test_each_group_gets_its_own_arm(contextual_policy, play_rounds):
    bandit = Bandit(["a", "b"], context={"device": str}, policy=contextual_policy, seed=1)
    own = {"phone": "a", "desktop": "b"}
    log = play_rounds(
        bandit,
        1_000,
        lambda arm, context: arm == own[context["device"]],
        lambda rng: {"device": rng.choice(list(own))},
    )
    assert np.mean([decision.arm == own[context["device"]] for context, decision in log]) > 0.85


def test_a_context_of_zeros_still_gets_the_arm_that_pays(regression_policy, play_rounds):
    bandit = Bandit(ABC, context=3, policy=regression_policy, seed=1)
    play_rounds(bandit, 500, lambda arm, _: arm == "c", lambda rng: rng.normal(size=3))
    assert bandit.shares(np.zeros(3))["c"] > 0.9


def test_only_eligible_arms_are_chosen(policy):
    bandit = Bandit(ABC, policy=policy, seed=1)
    bandit.learn_many(build_counts(a=(900, 1_000), b=(100, 1_000), c=(100, 1_000)))
    assert {(d.arm, d.probability) for d in (bandit.choose(eligible=["c"]) for _ in range(20))} == {("c", 1)}
    assert "a" not in {bandit.choose(eligible=["b", "c"]).arm for _ in range(200)}
    with pytest.raises(KujiError, match="eligible is empty"):
        bandit.choose(eligible=[])
    assert bandit.shares()["a"] > 0.3


def test_equal_arms_with_huge_counts_share_evenly(policy):
    bandit = Bandit(ABC, policy=policy)
    bandit.learn_many(build_counts(**dict.fromkeys(ABC, (900, 600_000))))
    assert bandit.shares() == pytest.approx(dict.fromkeys(ABC, 1 / 3), abs=1e-9)


def test_column_order_does_not_matter(contextual_policy):
    rng = np.random.default_rng(0)
    contexts = pl.DataFrame({name: rng.choice(list("xyz"), 300) for name in ("device", "city")})
    history = contexts.with_columns(arm=rng.choice(list(ADS), 300), reward=rng.random(300) < 0.3)
    frames = []
    for step in (1, -1):
        bandit = Bandit(ADS, context={"device": str, "city": str}, policy=contextual_policy, seed=1)
        bandit.learn_many(history[history.columns[::step]])
        frames.append(bandit.choose_many(contexts[contexts.columns[::step]]))
    assert frames[0].equals(frames[1])


CONTINUE_SCRIPT = """
def continue_bandit(bandit, pending, round_count):
    for decision in pending:
        bandit.learn(decision, 1)
    log = []
    for index in range(round_count):
        decision = bandit.choose({"who": "xyzw"[index % 4]})
        bandit.learn(decision, index % 3 == 0)
        log.append((decision.arm, decision.probability))
    return repr(log)
"""


def test_a_saved_bandit_continues_in_a_new_process(policy, add_settings, play_rounds, scale_size, tmp_path):
    round_count = scale_size(200, 10)
    settings = {"thompson": "prior=[2,30]", "random": "floor=0.1"}.get(policy, "half_life=500")
    bandit = Bandit(ADS, context={"who": str}, policy=add_settings(policy, settings), caps={"x/p": 150})
    play_rounds(bandit, round_count, lambda *_: 0.2, lambda rng: {"who": rng.choice(["x", "y", None])})
    bandit.add_arm("z/p", {"design": "z", "font": "p"})
    bandit.retire_arm("y/q")
    pending = [bandit.choose({"who": "z"}, eligible=["x/q", "z/p"]).id for _ in range(5)]
    bandit.save(tmp_path / "bandit.kuji")
    call = f"continue_bandit(kuji.Bandit.load('bandit.kuji'), {pending}, {round_count})"
    script = f"{CONTINUE_SCRIPT}\nimport kuji\nprint({call})"
    exec(CONTINUE_SCRIPT, namespace := {})
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.strip() == namespace["continue_bandit"](bandit, pending, round_count)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_draw_differently(policy, add_settings):
    bandit, fork = Bandit(ABC, policy=add_settings(policy, "floor=0.5")), multiprocessing.get_context("fork")
    queue = fork.SimpleQueue()
    for _ in range(2):
        worker = fork.Process(target=lambda: queue.put([bandit.choose() for _ in range(60)]))
        worker.start()
        worker.join()
    first, second = queue.get(), queue.get()
    assert [decision.arm for decision in first] != [decision.arm for decision in second]
    assert len({decision.id for decision in first + second}) == 120


def test_threads_lose_no_update(policy, scale_size):
    round_count = scale_size(500, 25)
    bandit = Bandit(ABC, context={"who": str}, policy=policy, caps={"a": 100})

    def run_worker(worker):
        for round_index in range(round_count):
            bandit.learn(
                bandit.choose({"who": str(round_index % 20)}, eligible=ABC[worker % 2 :]), round_index % 2
            )

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run_worker, range(8)))
    finally:
        sys.setswitchinterval(interval)
    has_tables = bandit.policy.uses_context and not bandit.policy.uses_terms
    totals = sum(bandit.estimates({"who": str(who)})["count"] for who in range(20 if has_tables else 1))
    assert totals.sum() == 8 * round_count
    assert totals[0] <= 100
    assert bandit.pending == 0


@pytest.mark.parametrize("policy", ["epsilon-greedy", "top-two"])
def test_an_arm_never_chosen_goes_first_only_once(policy):
    bandit = Bandit(ABC, policy=policy, seed=1)
    bandit.learn_many(build_counts(a=(30, 100), b=(20, 100)))
    assert 0 < (bandit.choose_many(1_000)["arm"] == "c").sum() < 500
