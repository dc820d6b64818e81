import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from kuji import Bandit, KujiError
from kuji.bandit import serialization


@pytest.fixture
def saved(tmp_path):
    bandit = Bandit(["a", "b"], policy="thompson", seed=1)
    bandit.learn_many({"arm": ["a", "b"], "reward": [30, 20], "count": [100, 100]})
    bandit.save(tmp_path / "bandit.kuji")
    return bandit, tmp_path / "bandit.kuji"


def test_damage_is_refused_or_harmless(saved):
    bandit, path = saved
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    flipped = [
        whole[:at] + bytes([whole[at] ^ 0x21]) + whole[at + 1 :] for at in rng.integers(len(whole), size=200)
    ]
    for data in [b"", b"hello", pickle.dumps({}), whole[: len(whole) // 2], *flipped]:
        path.write_bytes(data)
        try:
            loaded = Bandit.load(path)
        except KujiError as error:
            refused += "is damaged" in str(error)
        else:
            assert loaded.shares() == bandit.shares()
    assert refused > 100


def test_a_newer_format_is_refused(saved, monkeypatch):
    bandit, path = saved
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "VERSION", 99)
        bandit.save(path)
    with pytest.raises(KujiError, match="newer kuji, in format 99"):
        Bandit.load(path)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    bandit, path = saved
    bandit.choose()

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(KujiError, match="No space left"):
        bandit.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert Bandit.load(path).pending == 0


def test_reseeding_gives_each_loader_its_own_stream(saved):
    _, path = saved
    same, again, other = Bandit.load(path), Bandit.load(path), Bandit.load(path, reseed=True)
    arms = same.choose_many(500)["arm"]
    assert arms.equals(again.choose_many(500)["arm"])
    assert not arms.equals(other.choose_many(500)["arm"])


def test_a_decision_made_after_the_last_save_is_not_mistaken_for_a_new_one(tmp_path):
    bandit = Bandit(["a", "b"], context={"who": str}, policy="thompson")
    bandit.choose({"who": "half an emoji \ud83d"})
    bandit.save(tmp_path / "bandit.kuji")
    lost, restarted = bandit.choose({"who": "x"}), Bandit.load(tmp_path / "bandit.kuji")
    restarted.choose({"who": "x"})
    with pytest.raises(KujiError, match="not pending"):
        restarted.learn(lost, 1)


def test_pickled_copies_of_an_unseeded_bandit_draw_differently():
    data = pickle.dumps(Bandit(["a", "b"], policy="thompson"))
    first, second = (pickle.loads(data).choose_many(100)["arm"] for _ in range(2))
    assert not first.equals(second)


def edit_archive(path, edit):
    """Rewrites a saved bandit with valid checksums, after `edit(header, arrays)`."""
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").tobytes())
    edit(header, arrays)
    with path.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


@pytest.fixture
def saved_regression(tmp_path):
    bandit = Bandit({"a": {"size": 1}, "b": {"size": 2}}, context={"who": str}, seed=1)
    for who in "xyx":
        bandit.learn(bandit.choose({"who": who}), 1)
    bandit.choose({"who": "y"})
    bandit.save(tmp_path / "bandit.kuji")
    return tmp_path / "bandit.kuji"


def test_every_stored_field_of_auto_is_required(saved_regression):
    original = saved_regression.read_bytes()
    with np.load(saved_regression) as archive:
        array_names, header = set(archive) - {"header"}, json.loads(archive["header"].tobytes())
    edits = [lambda _, arrays, name=name: arrays.pop(name) for name in array_names]
    edits += [lambda header, _, name=name: header.pop(name) for name in header]
    edits += [lambda header, _, name=name: header["spec"].pop(name) for name in header["spec"]]
    edits += [
        lambda header, _, name=name: header["spec"]["arms"][0].pop(name) for name in ("attributes", "cap")
    ]
    for edit in edits:
        saved_regression.write_bytes(original)
        edit_archive(saved_regression, edit)
        with pytest.raises(KujiError, match="is damaged"):
            Bandit.load(saved_regression)


@pytest.mark.parametrize("value", [-7, 10**9])
@pytest.mark.parametrize(
    "name",
    ["history.arms", "history.contexts", "pending.arms", "pending.contexts", "distributions.context_indices"],
)
def test_an_index_out_of_range_is_refused_for_auto(saved_regression, name, value):
    edit_archive(saved_regression, lambda _, arrays: arrays[name].fill(value))
    with pytest.raises(KujiError, match="is damaged"):
        Bandit.load(saved_regression)


@pytest.mark.parametrize("value", [-7, 10**9])
@pytest.mark.parametrize(
    "name",
    [
        *("ledger.arms", "ledger.size", "learner.arms.open", "learner.plans.rows.count"),
        *(
            "learner.model.design.slots",
            "learner.model.history.rows.buckets",
            "learner.model.history.rows.tags",
        ),
    ],
)
def test_an_index_out_of_range_is_refused_in_version_1(tmp_path, name, value):
    path = Path(shutil.copy(Path(__file__).parents[1] / "formats/bandits/1/auto.kuji", tmp_path))
    edit_archive(path, lambda _, arrays: np.copyto(arrays[name], np.int64(value), casting="unsafe"))
    with pytest.raises(KujiError, match="is damaged"):
        Bandit.load(path)


def test_an_edited_header_is_refused_for_auto(saved_regression):
    original = saved_regression.read_bytes()
    for key, value in [
        ("history_capacity", 1),
        ("history_capacity", 2**25),
        ("categories", [[10**9, [["x"], ["y"]]]]),
        ("categories", [[1, [["x"], ["y"]]]]),
        ("features", [[[[], []], 0, "[]"]] * 2),
    ]:
        saved_regression.write_bytes(original)
        edit_archive(saved_regression, lambda header, _, key=key, value=value: header.update({key: value}))
        with pytest.raises(KujiError, match="is damaged"):
            Bandit.load(saved_regression)


def test_saving_changes_no_later_decision(policy, play_rounds):
    saved, twin = (Bandit(["a", "b", "c"], context={"who": str}, policy=policy, seed=1) for _ in range(2))
    for seed in range(5):
        saved = pickle.loads(pickle.dumps(saved))
        logs = [
            play_rounds(each, 150, lambda *_: 0.2, lambda rng: {"who": rng.choice(["x", "y"])}, seed=seed)
            for each in (saved, twin)
        ]
        assert logs[0] == logs[1]


def test_arms_with_equal_attributes_added_one_by_one_survive_a_save():
    bandit = Bandit({"a": {"size": 1}, "b": {"size": 2}}, context={"who": str}, policy="linucb", seed=1)
    bandit.learn(bandit.choose({"who": "x"}), 1)
    for number in range(35):  # only the first few get weights by context
        bandit.add_arm(str(number), {"size": 1})
    assert pickle.loads(pickle.dumps(bandit)).estimates({"who": "x"}).equals(bandit.estimates({"who": "x"}))
