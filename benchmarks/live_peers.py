"""Each peer's choose-and-learn loop, by its fastest public calls. A loop returns its number of rounds."""

import itertools
import warnings

import ads
import bayesianbandits
import gittins
import numpy as np
import river.bandit

warnings.simplefilter("ignore")


def run_river(create_policy, rates, uniforms):
    policy, arms = create_policy(), list(range(len(rates)))
    for uniform in uniforms:
        arm = policy.pull(arms)
        policy.update(arm, uniform < rates[arm])
    return len(uniforms)


def run_river_linucb(named_contexts, rewards):
    policy, arms = river.bandit.LinUCBDisjoint(), list(range(len(rewards[0])))
    for context, arm_rewards in zip(named_contexts, rewards, strict=True):
        arm = policy.pull(arms, context=context)
        policy.update(arm, context, arm_rewards[arm])
    return len(named_contexts)


def run_gittins(contexts, candidates, rates, uniforms):
    state = gittins.create(bits=8, horizon=3600.0)
    rounds = zip(uniforms, itertools.cycle(contexts), itertools.cycle(rates))
    for index, (uniform, context, arm_rates) in enumerate(rounds):
        record = gittins.decide(state, context, candidates, float(index), "bench")
        gittins.learn(
            state, record.decision_id, 1.0 if uniform < arm_rates[record.chosen] else 0.0, float(index)
        )
    return len(uniforms)


def run_bayesianbandits_on_ads(create_learner, create_rule, uniforms):
    def get_features(context, tokens):
        return ads.FEATURES[int(context[0, 0]), tokens].T[None]

    arms = [bayesianbandits.Arm(index) for index in range(len(ads.ARMS))]
    featurizer = bayesianbandits.FunctionArmFeaturizer(get_features)
    agent = bayesianbandits.LipschitzContextualAgent(
        arms, create_rule(), featurizer, create_learner(), random_seed=0
    )
    contexts, rewards = np.arange(4.0).reshape(4, 1, 1), np.array([[0.0], [1.0]])
    for index, uniform in enumerate(uniforms):
        audience = index % 4
        (arm,) = agent.pull(contexts[audience])
        agent.select_for_update(arm).update(
            contexts[audience], rewards[int(uniform < ads.RATES[audience, arm])]
        )
    return len(uniforms)
