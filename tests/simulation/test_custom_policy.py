import pytest

import kuji


class PlainThompson:
    def __init__(self):
        self.shapes = {}

    def choose(self, context, eligible, rng):
        return max(eligible, key=lambda arm: rng.beta(*self.shapes.setdefault(arm, [1, 1])))

    def learn(self, arm, context, reward):
        self.shapes[arm][reward == 0] += 1


def test_plain_python_thompson_earns_what_the_compiled_one_does():
    result = kuji.simulate(
        [0.2, 0.5, 0.4], [PlainThompson, PlainThompson(), "thompson"], runs=150, horizon=200, seed=1
    )
    assert result.summary["policy"].to_list() == ["PlainThompson", "PlainThompson (2)", "thompson"]
    by_class, by_instance, compiled = result.summary["regret"]
    assert by_class == by_instance
    assert by_class == pytest.approx(compiled, rel=0.25)


@pytest.mark.parametrize(
    ("feedback", "known"),
    [
        ({"delay": 2}, [0, 0, 0, 1, 2, 3, 4]),
        ({"batch": 3}, [0, 0, 0, 3, 3, 3, 6]),
        ({"delay": 1, "batch": 3}, [0, 0, 0, 2, 2, 2, 5]),
    ],
)
def test_feedback_comes_when_due_and_with_its_own_context(feedback, known):
    seen, learned = [], []

    class Watcher:
        def choose(self, context, eligible, rng):
            seen.append(len(learned))
            return eligible[0]

        def learn(self, arm, context, reward):
            learned.append((context["day"], reward))

    days = {"mon": 1, "tue": 0}
    scenario = kuji.Scenario(context={"day": list(days)}, arrival="rotation", arms={"a": {"rate": days}})
    kuji.simulate(scenario, Watcher, runs=1, horizon=7, **feedback)
    assert seen == known
    assert learned[:4] == [("mon", 1), ("tue", 0)] * 2


def test_its_own_exception_reaches_the_caller():
    class Broken(PlainThompson):
        def learn(self, arm, context, reward):
            raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        kuji.simulate([0.1, 0.2], Broken)


def test_an_arm_that_is_not_eligible_is_refused():
    class Stubborn(PlainThompson):
        def choose(self, context, eligible, rng):
            return "gone"

    with pytest.raises(kuji.KujiError, match="Stubborn chose 'gone'"):
        kuji.simulate([0.1, 0.2], Stubborn)
