import numpy as np
import pytest

import kuji
from kuji.engine.lockstep import LockstepSimulator


@pytest.mark.parametrize("policy", ["ucb", "epsilon-greedy:epsilon=0.3", "epsilon-greedy:epsilon=0"])
@pytest.mark.parametrize("rates", [[0.02, 0.03, 0.03, 0.01, 0.0], [0.6, 0.4]])
def test_runs_in_lockstep_are_those_of_the_general_simulator(monkeypatch, policy, rates):
    created, create_simulator = [], LockstepSimulator.create_if_supported

    def create_and_record(*arguments):
        created.append(create_simulator(*arguments))
        return created[-1]

    results = []
    for factory in (create_and_record, lambda *arguments: None):
        monkeypatch.setattr(LockstepSimulator, "create_if_supported", factory)
        result = kuji.simulate(rates, policy, runs=75, horizon=1_234, seed=4)
        results.append(next(iter(result.run_results.values())))
    assert all(created)
    assert created
    for name, values in vars(results[0]).items():
        np.testing.assert_allclose(values, getattr(results[1], name), rtol=1e-9, atol=1e-9, err_msg=name)
