import io
import pickle

import numpy as np
import polars as pl
import pytest

import kuji
from kuji import KujiError
from kuji.engine.models import effect_table

ATTRIBUTES = {"section": str, "price": float, "embedding": 4}


def create_item(**changes):
    return {"section": "sport", "price": 9.5, "embedding": [0.1, 0.2, 0.3, 0.4]} | changes


def compute_sigmoid(score):
    return 1 / (1 + np.exp(-score))


def get_means(bandit, context, candidates=None):
    return bandit.estimates(context, candidates)["mean"].to_numpy()


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        (None, "candidates is missing"),
        ({}, "candidates is empty"),
        ("abc", "must map ids to attributes"),
        ({"": create_item()}, "id must be text or a whole number, not ''"),
        ({True: create_item()}, "not True"),
        ([("a", create_item()), ("a", create_item())], "'a' is listed twice"),
        ({1: create_item(), "1": create_item()}, "'1' is listed twice"),
        ({"a": {}}, "'a' lacks the attribute 'section'"),
        ({"a": [1, 2, 3]}, "attributes of candidate 'a' must be a dict"),
        ({"a": create_item(prize=1)}, "prize"),
        (
            {"a": create_item(), "b": create_item(embedding=[1.0] * 3)},
            "'b' must be a vector of 4 numbers, not 3",
        ),
        ({"a": create_item(embedding=np.array([0, np.nan, 0, 0]))}, "'a', at index 1, must be a finite"),
        ({"a": create_item(embedding=["1"] * 4)}, "'a', at index 0"),
        ({"a": create_item(price=np.nan)}, "price of candidate 'a' must be a finite number"),
        ({"a": create_item(price="9.5")}, "price of candidate 'a'"),
        ({"a": create_item(price=1e40)}, "too large"),
        ({"a": create_item(section=["x"])}, "'section' of candidate 'a'"),
        (dict.fromkeys(range(10_001), create_item()), "exceed the limit of 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_candidate_is_named_and_changes_nothing(candidates, message):
    bandit, twin = (kuji.Bandit(attributes=ATTRIBUTES, seed=1) for _ in range(2))
    with pytest.raises(KujiError, match=message):
        bandit.choose(candidates=candidates)
    valid = {name: create_item() for name in "xyz"}
    assert bandit.pending == 0
    assert bandit.rank(2, candidates=valid) == twin.rank(2, candidates=valid)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kuji.Bandit().rank(3, candidates=["a", "b"]), "cannot rank 3 candidates: only 2"),
        (lambda: kuji.Bandit(["a"], policy="thompson").choose(candidates=["b"]), "has declared arms"),
        (lambda: kuji.Bandit().choose(candidates={"a": {"price": 1}}), "none is declared"),
        (lambda: kuji.Bandit().choose(eligible=["c"], candidates=["a"]), "'c'"),
        (lambda: kuji.Bandit(attributes={"v": 5_000}), "1 to 4,096 numbers"),
        (lambda: kuji.Bandit(policy="top-two"), "does not work with candidates"),
        (lambda: kuji.Bandit(policy="thompson:prior=[1,9]"), "prior cannot be given"),
        (lambda: kuji.Bandit(context={"v": 3}).choose({"v": [1, 2]}, candidates=["a"]), "vector of 3"),
        (lambda: kuji.Bandit({"a": {"v": [1, 2]}, "b": {"v": [1]}}), "arm 'b' must be a vector of 2"),
    ],
)
def test_unsupported_uses_are_refused(call, message):
    with pytest.raises(KujiError, match=message):
        call()


@pytest.mark.parametrize("settings", [{}, {"minimize": True}, {"reward": "amount"}], ids=str)
def test_estimates_of_bare_ids_approach_their_sample_means(settings):
    bandit, rng, unit = (
        kuji.Bandit(seed=1, **settings),
        np.random.default_rng(1),
        1e4 if "reward" in settings else 1,
    )
    rewards = {name: unit * (rng.random(1_000) < rate) for name, rate in (("a", 0.1), ("b", 0.3), ("c", 0.6))}
    for index in range(1_000):
        for name, values in rewards.items():
            bandit.learn(bandit.choose(candidates=[name]), values[index])
    estimates = bandit.estimates(candidates=list(rewards))
    assert estimates["count"].to_list() == [1_000] * 3
    assert estimates["mean"].to_list() == pytest.approx(
        [each.mean() for each in rewards.values()], abs=0.03 * unit
    )
    assert bandit.shares(candidates=list(rewards))["a" if "minimize" in settings else "c"] > 0.99


def test_an_unseen_item_is_judged_by_its_attributes_in_each_context():
    bandit, rng = (
        kuji.Bandit(attributes=ATTRIBUTES, context={"country": str}, seed=1),
        np.random.default_rng(1),
    )

    def sample_item():
        return create_item(
            section=rng.choice(["x", "y"]), price=rng.normal(500, 90), embedding=rng.normal(size=4)
        )

    def compute_rate(item, country):
        taste = item["embedding"][0] * (1 if country == "fr" else -1)
        return compute_sigmoid(-1 + taste + (item["section"] == "x") - (item["price"] - 500) / 180)

    for index in range(4_000):
        item, country = sample_item(), rng.choice(["fr", "de"])
        decision = bandit.choose({"country": country}, candidates={index: item})
        bandit.learn(decision, rng.random() < compute_rate(item, country))
    unseen = {f"new-{index}": sample_item() for index in range(200)}
    for country in ("fr", "de"):
        expected = [compute_rate(item, country) for item in unseen.values()]
        assert np.abs(get_means(bandit, {"country": country}, unseen) - expected).mean() < 0.05


def test_a_late_reward_trains_on_what_was_shown_also_after_loading():
    bandit, twin = (kuji.Bandit(attributes=ATTRIBUTES, seed=1) for _ in range(2))
    vector = np.arange(4.0)
    item, original = create_item(embedding=vector), create_item(embedding=vector.copy())
    decision, twin_decision = bandit.choose(candidates={"a": item}), twin.choose(candidates={"a": original})
    vector[:], item["section"] = 9, "other"
    bandit.cancel(bandit.choose(candidates={"a": item, "b": item}))
    bandit = pickle.loads(pickle.dumps(bandit))
    bandit.learn(decision, 1)
    twin.learn(twin_decision, 1)
    probes = {"a": original, "b": item}
    assert bandit.estimates(None, probes).equals(twin.estimates(None, probes))


def test_history_from_a_file_credits_an_id_that_has_surrounding_spaces(tmp_path):
    (tmp_path / "history.csv").write_text("arm,reward\n pad,1\n pad,0\nother,0\n")
    bandit = kuji.Bandit()
    bandit.learn_many(tmp_path / "history.csv")
    assert bandit.estimates(candidates=[" pad", "other"])["count"].to_list() == pytest.approx([2, 1])
    with pytest.raises(kuji.KujiError, match="listed twice"):
        bandit.choose(candidates=[" pad", "pad"])


def test_an_id_with_a_lone_surrogate_is_refused():
    with pytest.raises(kuji.KujiError, match="lone surrogate"):
        kuji.Bandit().estimates(candidates=["a\ud800"])


def test_many_pending_decisions_share_a_repeated_item():
    bandit = kuji.Bandit(attributes={"embedding": 384}, seed=1)
    sizes = []
    for _ in range(2):
        bandit.choose_many(500, candidates={"a": {"embedding": np.ones(384)}})
        sizes.append(np.load(io.BytesIO(bandit.__getstate__()))["shown.item_values"].size)
    assert sizes[1] == sizes[0] < 300 * 384


def test_a_loaded_bandit_continues_with_the_same_rankings():
    def run_rounds(bandit, seed):
        rng, decisions = np.random.default_rng(seed), []
        for _ in range(150):
            items = {int(name): create_item(embedding=rng.normal(size=4)) for name in rng.permutation(30)[:9]}
            decisions += bandit.rank(3, {"user": rng.normal(size=20)}, candidates=items)
            for decision in decisions[-6:-3]:
                bandit.learn(decision, rng.random() < 0.3)
        return decisions

    bandit = kuji.Bandit(attributes=ATTRIBUTES, context={"user": 20}, caps={3: 20}, seed=1)
    run_rounds(bandit, 1)
    loaded = pickle.loads(pickle.dumps(bandit))
    assert (loaded.expire(), run_rounds(loaded, 2)) == (bandit.expire(), run_rounds(bandit, 2))


def test_caps_and_retirement_work_by_id():
    bandit = kuji.Bandit(caps={"a": 2}, seed=1)
    bandit.retire_arm("b")
    decisions = bandit.choose_many(100, candidates=["b", "a", "c"])
    assert dict(decisions["arm"].value_counts().iter_rows()) == {"a": 2, "c": 98}
    bandit.cancel(decisions.filter(arm="a")["id"][0])
    assert bandit.choose(eligible=["a"], candidates=["c", "a"]).arm == "a"
    bandit.add_arm("b")
    assert bandit.shares(candidates=["a", "b"]) == {"a": 0, "b": 1}


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["auto", "thompson", "epsilon-greedy"])
def test_decisions_follow_their_logged_probabilities(policy):
    bandit, names = kuji.Bandit(policy=policy, seed=1), ["a", "b", "c", "new"]
    bandit.learn_many({"arm": names[:3], "count": [300] * 3, "reward": [30, 33, 20]})
    shares = bandit.shares(candidates=names)
    decisions = bandit.choose_many(4_000, candidates=names)
    assert decisions["probability"].to_list() == pytest.approx([shares[name] for name in decisions["arm"]])
    assert [(decisions["arm"] == name).mean() for name in names] == pytest.approx(
        list(shares.values()), abs=0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize("as_vector", [False, True])
def test_384_attributes_leave_each_country_its_own_taste(as_vector):
    rng = np.random.default_rng(3)
    topics = rng.standard_normal((200, 6))
    vectors, rates = (
        topics @ rng.standard_normal((6, 384)) + rng.standard_normal((200, 384)),
        compute_sigmoid(topics.T / 2 - 3),
    )
    arms = {
        arm: {"v": row} if as_vector else {f"x{i}": x for i, x in enumerate(row)}
        for arm, row in enumerate(vectors)
    }
    bandit, (countries, items) = (
        kuji.Bandit(arms, context={"country": str}),
        np.indices(rates.shape).reshape(2, -1),
    )
    clicks = rng.binomial(2_000, rates).ravel()
    bandit.learn_many({"arm": items, "country": countries, "count": [2_000] * 1_200, "reward": clicks})
    for country, own_rates in enumerate(rates):
        assert list(bandit.shares({"country": country}).values()) @ own_rates > 0.95 * own_rates.max()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [3, 1_536])
def test_a_long_context_vector_decides_between_declared_arms(rank):
    rng = np.random.default_rng(1)
    factors = rng.standard_normal((8_500, rank))
    vectors = (
        factors if rank == 1_536 else factors @ rng.normal(size=(3, 1_536)) + rng.normal(size=(8_500, 1_536))
    )
    arms, best_arms = rng.integers(2, size=8_000), (factors.sum(axis=1) > 0).astype(int)
    bandit = kuji.Bandit([0, 1], context={"user": 1_536}, seed=1)
    bandit.learn_many(
        pl.DataFrame({"arm": arms, "reward": arms == best_arms[:8_000], "user": vectors[:8_000]})
    )
    chosen = [bandit.choose({"user": vector}).arm for vector in vectors[8_000:]]
    assert np.mean(chosen == best_arms[8_000:]) > (0.93 if rank == 3 else 0.75)


@pytest.mark.slow
@pytest.mark.parametrize("arms", [["a", "b"], None])
def test_every_value_of_a_large_category_has_its_effect(arms):
    users, names = np.repeat(np.arange(3_000), 2), ["a", "b"] * 3_000
    is_preferred = (users + np.arange(6_000)) % 2 == 0
    clicks = np.random.default_rng(1).binomial(40, np.where(is_preferred, 0.5, 0.1))
    bandit = kuji.Bandit(arms, context={"user": str}, seed=1)
    bandit.learn_many({"arm": names, "user": users, "count": [40] * 6_000, "reward": clicks}, unit=False)
    bandit, candidates = pickle.loads(pickle.dumps(bandit)), None if arms else ["a", "b"]
    chosen = [bandit.choose({"user": user}, candidates=candidates).arm for user in range(3_000)]
    assert np.mean([name == "ab"[user % 2] for user, name in enumerate(chosen)]) > 0.97


def test_a_full_table_evicts_rare_items_and_keeps_frequent_ones(monkeypatch):
    monkeypatch.setattr(effect_table, "MAX_ENTRIES", 2**10)
    bandit = kuji.Bandit(seed=1)
    for index in range(3_000):
        bandit.learn(bandit.choose(candidates=[index]), 0)
        if index % 10 == 0:
            bandit.learn(bandit.choose(candidates=["frequent"]), 1)
    assert bandit.estimates(candidates=[0, 2_999, "frequent"])["count"].to_list() == [0, 1, 300]


def test_history_that_is_sorted_by_reward_gives_the_items_rates():
    rewards = [1] * 100 + [0] * 400
    history = pl.DataFrame({"arm": ["a"] * 500, "reward": rewards, "embedding": [[0.5, 1.0]] * 500})
    bandit = kuji.Bandit(attributes={"embedding": 2})
    bandit.learn_many(history)
    assert get_means(bandit, None, {"a": {"embedding": [0.5, 1.0]}}) == pytest.approx([0.2], abs=0.02)


def test_a_cap_survives_a_restore_and_the_cancellation_of_an_uncounted_decision():
    bandit = kuji.Bandit()
    uncounted = bandit.choose(candidates=["a"])
    bandit.set_cap("a", 1)
    counted = bandit.choose(candidates=["a"])
    bandit = pickle.loads(pickle.dumps(bandit))
    bandit.cancel(uncounted)
    bandit.retire_arm("a")
    bandit.add_arm("a")
    assert bandit.shares(candidates=["a", "b"])["a"] == 0
    bandit.cancel(counted)
    assert bandit.shares(candidates=["a", "b"])["a"] > 0


@pytest.mark.parametrize("outlier_index", [0, 100])
def test_one_outlier_leaves_a_numbers_effect(outlier_index):
    bandit, rng, hits = kuji.Bandit(context={"x": float}, seed=1), np.random.default_rng(1), []
    for index in range(1_500):
        x = 1e9 if index == outlier_index else rng.normal()
        decision = bandit.choose({"x": x}, candidates=["a", "b"])
        hits.append((decision.arm == "a") == (x > 0))
        bandit.learn(decision, rng.random() < 0.1 + 0.4 * hits[-1])
    assert np.mean(hits[1_000:]) > 0.8
