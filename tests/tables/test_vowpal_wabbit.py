import copy
import gzip
import json

import numpy as np
import pytest

import kuji
from kuji import KujiError
from kuji.tables import read_table

ACTIONS = [
    {"_tag": "news", "i": {"id": "news"}, "Topic": [{"kind": "text"}, {"length": 3}]},
    {"_tag": "sport", "i": {"id": "sport"}, "Topic": [{"kind": "video"}]},
    {"_tag": "music", "i": {"id": "music"}},
]
EVENT = {
    "_label_cost": -1,
    "_label_probability": 0.7,
    "_label_Action": 2,
    "_labelIndex": 1,
    "Timestamp": "2026-08-13T20:40:28.7880000Z",
    "EventId": "4503599627370497",
    "a": [2, 3, 1],
    "c": {"User": {"country": "fr", "id": "u1", "_age": 3}, "Page": [{"is_home": True}], "_multi": ACTIONS},
    "p": [0.7, 0.2, 0.1],
}
OUTCOMES = [
    {"_label_cost": 0, "_a": [2, 0, 1], "_p": [0.5, 0.25, 0.25]},
    {"_label_cost": -1, "_a": [0, 1], "_p": [0.75, 0.25]},
]


@pytest.fixture
def write_log(tmp_path):
    def write_lines(*lines):
        path = tmp_path / "log"
        path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
        return path

    return write_lines


def omit_keys(event, *keys):
    return {key: value for key, value in event.items() if key not in keys}


def build_events(event_count, drop_probabilities=(0.0,)):
    rng, events = np.random.default_rng(0), []
    for index in range(event_count):
        distribution = rng.permutation([0.6, 0.3, 0.1])
        chosen = int(rng.choice(3, p=distribution))
        order = [chosen, *(action for action in range(3) if action != chosen)]
        label = {"_label_cost": -float(rng.random() < [0.1, 0.5, 0.2][chosen]), "_labelIndex": chosen}
        label |= {"_label_probability": distribution[chosen], "_label_Action": chosen + 1}
        lists = {"a": [action + 1 for action in order], "p": distribution[order].tolist()}
        events.append(EVENT | label | lists | {"pdrop": drop_probabilities[index % len(drop_probabilities)]})
    return events


def test_dsjson_becomes_a_kuji_log(write_log):
    dangling = {"RewardValue": 1.0, "EnqueuedTimeUtc": "2026-08-13T20:40:28Z", "EventId": "e"}
    path = write_log(dangling, EVENT | {"_skipLearn": True}, "", omit_keys(EVENT, "_label_cost"), EVENT)
    compressed = path.with_name("log.json.gz")
    compressed.write_bytes(gzip.compress(path.read_bytes()))
    for table in read_table(path), read_table(compressed):
        assert table.frame.to_dicts() == [
            {
                "time": EVENT["Timestamp"],
                "country": "fr",
                "User.id": "u1",
                "is_home": 1,
                "arm": "sport",
                "probability": 0.7,
                "reward": 1,
                "eligible": '["music","news","sport"]',
                "probabilities": '{"music":0.2,"news":0.1,"sport":0.7}',
                "attribute.kind": "video",
            }
        ]
        assert table.row_location(0) == "line 5"
        assert table.notes[1:] == (
            "skipped dangling rewards: 1",
            "skipped events with `_skipLearn`: 1",
            "skipped events without a cost: 1",
        )


def test_the_label_takes_precedence_over_the_lists(write_log):
    events = [
        EVENT | {"a": [1, 2, 3], "p": [0.1, 0.7, 0.2], "_label_Action": 1},
        omit_keys(EVENT, "_labelIndex"),
        omit_keys(EVENT, "_labelIndex", "_label_Action", "_label_probability"),
    ]
    assert read_table(write_log(*events)).frame.unique().select("arm", "probability").rows() == [
        ("sport", 0.7)
    ]
    table = read_table(write_log(EVENT, EVENT | {"p": [0.1, 0.7, 0.2]}))
    assert table.frame["probabilities"].is_null().all()
    assert "ignored `p`" in table.notes[-1]


def test_actions_without_tags(write_log):
    first, second, third = ({"topic": topic} for topic in ("a", "b", "c"))
    fixed, shuffled = (
        EVENT | {"c": {"_multi": each}} for each in ([first, second, third], [second, third, first])
    )
    assert read_table(write_log(fixed, fixed)).frame["arm"].to_list() == ["2", "2"]
    assert read_table(write_log(fixed, shuffled)).frame["arm"].to_list() == ["topic=b", "topic=c"]
    assert (
        read_table(write_log(EVENT | {"c": {"x": 1}})).frame["probabilities"][0]
        == '{"1":0.1,"2":0.7,"3":0.2}'
    )


def test_outcomes_become_a_ranking(write_log):
    frame = read_table(write_log({"c": EVENT["c"] | {"_slots": [{}, {}]}, "_outcomes": OUTCOMES})).frame
    assert frame.select("ranking", "slot", "arm", "reward", "probabilities").rows() == [
        (1, 1, "music", 0, '{"music":0.5,"news":0.25,"sport":0.25}'),
        (1, 2, "news", 1, '{"news":0.75,"sport":0.25}'),
    ]
    assert frame["attribute.length"].to_list() == [0, 3]


@pytest.mark.parametrize("drop_probabilities", [(0.0,), (0.0, 0.5, 0.9)])
def test_estimates_match_their_definitions(write_log, drop_probabilities):
    events = build_events(600, drop_probabilities)
    counts = np.array([1 / (1 - event["pdrop"]) for event in events])
    weights = counts / [3 * event["_label_probability"] for event in events]
    total = -weights @ [event["_label_cost"] for event in events]
    estimates = kuji.evaluate(write_log(*events), "random", estimators=["ips", "snips"])
    assert estimates["value"].to_list() == pytest.approx([total / counts.sum(), total / weights.sum()])


def test_a_report_refuses_a_log_that_was_sampled_by_reward(write_log):
    events = build_events(300, (0.0, 0.5))
    assert kuji.report(write_log(*events)).arms["count"].sum() == 300
    path = write_log(*(event | {"pdrop": 0.0 if event["_label_cost"] else 0.9} for event in events))
    with pytest.raises(KujiError, match="'pdrop' depends on the reward"):
        kuji.report(path)


@pytest.mark.slow
def test_report_and_history_read_dsjson(write_log, tmp_path):
    path = write_log(*build_events(600))
    assert kuji.report(path).winner == "sport"
    names = ["news", "sport", "music"]
    bandit = kuji.Bandit(names, context={"country": str}, policy="thompson")
    bandit.learn_many(path)
    assert bandit.estimates({"country": "fr"})["count"].sum() == 600
    assert bandit.shares({"country": "fr"})["sport"] > 0.9
    with kuji.Experiment.create(
        "a", names, policy="thompson", history=path, window="1h", db=tmp_path / "kuji.db"
    ) as experiment:
        assert experiment.shares()["sport"] > 0.9


def test_single_line_text(write_log):
    lines = [
        "1:2:0.4 | a c",
        "| b",
        "",
        "3:-0.5:0.2 'id7 |user:2 age:10 country=fr |time:1 age:3",
        "2 1:0:1 x| a a",
    ]
    table = read_table(write_log(*lines))
    assert table.frame.drop("probabilities").to_dict(as_series=False) == {
        "a": [1, 0, 2],
        "c": [1, 0, 0],
        "user.age": [0, 20, 0],
        "country": [None, "fr", None],
        "time.age": [0, 3, 0],
        "arm": ["1", "3", "1"],
        "probability": [0.4, 0.2, 1],
        "reward": [-2, 0.5, 0],
        "eligible": [None, None, '["1","2"]'],
    }
    assert table.row_location(1) == "line 4"


@pytest.mark.parametrize("shared", [[], ["shared |User country=fr"]])
def test_multiline_text(write_log, shared):
    first = [*shared, "x|Item price:2", "0:-1:0.25 'y |Item price:3", "z|Item price:1", ""]
    second = [*shared, "7:0:0.5 z|Item price:1", "x|Item price:2", ""]
    frame = read_table(write_log(*first, *shared, "x|a", "y|b", "", *second)).frame
    assert frame.select("arm", "probability", "reward", "eligible", "attribute.price").rows() == [
        ("y", 0.25, 1, '["x","y","z"]', 3),
        ("z", 0.5, 0, '["x","z"]', 1),
    ]
    assert ("country" in frame.columns) == bool(shared)


@pytest.mark.parametrize(
    "lines", [["time|arm", "12:30:45 |a"], ["time | arm", "12:30:45 | a"], ["id|note", "1|shared", "", "2|b"]]
)
def test_a_table_with_bars_is_not_a_log(write_log, lines):
    assert len(read_table(write_log(*lines)).columns) == 2


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([EVENT, json.dumps(EVENT)[:-9]], "line 2: not one valid JSON object"),
        ([EVENT | {"_label_probability": 0}], "line 1: the probability 0 is not above 0"),
        (
            [EVENT | {"_label_cost": "NaN"}],
            r"line 1: Expected `float \| null`, got `str` - at `\$._label_cost`",
        ),
        ([EVENT | {"pdrop": 1}], "`pdrop` is 1"),
        ([EVENT | {"_labelIndex": 3}], "labelled action is not among"),
        ([EVENT | {"a": [2, 3, 4]}], "not among the event's 3 actions"),
        ([EVENT | {"p": [0.7]}], "3 actions and 1 probabilities"),
        ([EVENT | {"c": {"_multi": [ACTIONS[0]] * 3}}], "two actions are named 'news'"),
        ([EVENT | {"c": {"_multi": [{"_slot_id": 0}]}}], "slates"),
        ([omit_keys(EVENT, "c")], "plain --json"),
        ([{"_label_ca": {"cost": 1}, "c": {}}], "continuous actions"),
        ([EVENT | {"_skipLearn": True}], r"without a labelled event \(skipped events with `_skipLearn`: 1\)"),
        (["1:2:0.4 | a", "1:2 | a"], "line 2: the label '1:2' is not action:cost:probability"),
        (["1:2:0.4 | a", "1:2:0.4| a"], "line 2: a label touches"),
        (["1:2:0.4 | a", "1:nan:0.4 | a"], "line 2: the cost nan"),
        (["1:2:0.5 2:1:0.5 | a"], "2 labels"),
        (["shared | a", "0:1:0.5 | b", "shared | a", "| c"], "line 3 is `shared`"),
        (["ccb shared | a", "ccb action | b", "ccb slot 0:1:1 |"], "give the log as DSJSON"),
    ],
)
def test_invalid_and_unsupported_logs_are_named(write_log, lines, message):
    with pytest.raises(KujiError, match=message):
        read_table(write_log(*lines))


@pytest.mark.slow
def test_a_bandit_with_candidates_learns_from_the_logged_attributes(write_log):
    bandit = kuji.Bandit(attributes={"kind": str}, context={"country": str}, policy="epsilon-greedy")
    reference = copy.deepcopy(bandit)
    ranking = {"c": EVENT["c"], "_outcomes": OUTCOMES}
    with pytest.raises(KujiError, match="line 2, column 'slot': 2 is a later slot"):
        bandit.learn_many(write_log(EVENT, ranking))
    with pytest.raises(KujiError, match=r"no column 'attribute\.kind'"):
        bandit.learn_many({"arm": ["a"], "reward": [1], "country": ["fr"]})
    events = build_events(200)
    bandit.learn_many(write_log(*events))
    context, candidates = (
        {"country": "fr"},
        {"news": {"kind": "text"}, "sport": {"kind": "video"}, "music": {"kind": None}},
    )
    names = [ACTIONS[event["_labelIndex"]]["_tag"] for event in events]
    reference.learn_many(
        [
            context | candidates[name] | {"arm": name, "reward": -event["_label_cost"]}
            for name, event in zip(names, events, strict=True)
        ]
    )
    means, expected = (each.estimates(context, candidates)["mean"].to_list() for each in (bandit, reference))
    assert means == pytest.approx(expected, rel=0.01)
    assert np.argmax(means) == 1
