"""The `ads` scenario as plain arrays, for the peers."""

import numpy as np
import polars as pl

import kuji

SCENARIO = kuji.Scenario.load("ads")
ARMS = {name: arm.attributes for name, arm in SCENARIO.truth.arms.items()}
AUDIENCES = SCENARIO.truth.contexts["audience"].to_list()
RATES = SCENARIO.truth.rates[0]
TERMS = SCENARIO.settings.terms

# The names of the four features that are non-zero, by audience and ad; then the same as 34 indicators.
FEATURE_NAMES = [
    [
        [f"c_{ad['campaign']}", f"a_{audience}", f"d_{audience}_{ad['design']}", f"f_{audience}_{ad['font']}"]
        for ad in ARMS.values()
    ]
    for audience in AUDIENCES
]
_codes = pl.Series(np.ravel(FEATURE_NAMES)).rank("dense").to_numpy().reshape(4, 48, 4) - 1
FEATURES = np.eye(34)[_codes].sum(axis=2)
