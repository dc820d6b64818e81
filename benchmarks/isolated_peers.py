"""The peers that have no build for kuji's Python. `make bench` installs them in .venv-peers.

`start_workload` runs this file there. A `prepare_*` function builds its inputs, and returns the loop to time.
"""

import atexit
import bisect
import io
import itertools
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"


def prepare_pymab(class_name, rates, uniforms):
    import pymab.policies

    def run_rounds():
        policy, rng = getattr(pymab.policies, class_name)(n_arms=len(rates)), np.random.default_rng(0)
        for uniform in uniforms:
            arm = policy.select_action(rng=rng)
            policy.update(action=arm, reward=1.0 if uniform < rates[arm] else 0.0)
        return len(uniforms)

    return run_rounds


def prepare_pymab_linucb(contexts, rewards):
    from pymab.policies import LinUCBPolicy

    arm_count, feature_count = len(rewards[0]), len(contexts[0])
    tiled_contexts = [np.tile(context, (arm_count, 1)) for context in contexts]

    def run_rounds():
        policy, rng = LinUCBPolicy(n_arms=arm_count, n_features=feature_count), np.random.default_rng(0)
        for context, arm_rewards in zip(tiled_contexts, rewards, strict=True):
            arm = policy.select_action(context=context, rng=rng)
            policy.update(action=arm, reward=arm_rewards[arm], context=context)
        return len(contexts)

    return run_rounds


def prepare_vowpal_wabbit(feature_names, rates, uniforms):
    """Every example is parsed beforehand, labelled ones too. The arguments are by audience and arm."""
    from vowpalwabbit import Workspace

    workspace = Workspace("--cb_explore_adf --epsilon 0.1 --quiet")
    audience_count, arm_count = np.shape(rates)
    lines = [[f"|ad {' '.join(names)}" for names in audience] for audience in feature_names]
    unlabelled, labelled = [workspace.parse(each) for each in lines], {}
    for audience, arm, reward in itertools.product(range(audience_count), range(arm_count), (0, 1)):
        (example,) = workspace.parse([f"0:{-reward}:0.5 {lines[audience][arm]}"])
        examples = unlabelled[audience]
        labelled[audience, arm, reward] = [*examples[:arm], example, *examples[arm + 1 :]]

    def run_rounds():
        for index, uniform in enumerate(uniforms):
            audience = index % audience_count
            cumulative = list(itertools.accumulate(workspace.predict(unlabelled[audience])))
            arm = min(bisect.bisect(cumulative, uniforms[index - 1]), arm_count - 1)
            workspace.learn(labelled[audience, arm, uniform < rates[audience][arm]])
        return len(uniforms)

    return run_rounds


def _parse_candidates(workspace, embeddings, audience_count):
    """Return each audience's shared example, each item's features as text, and each item's example."""
    texts = [
        f"|i item{item} |e " + " ".join(f"{index}:{value:.5g}" for index, value in enumerate(embedding))
        for item, embedding in enumerate(embeddings)
    ]
    shared = [workspace.parse([f"shared |u audience{index}", "|i x"])[0] for index in range(audience_count)]
    return shared, texts, [workspace.parse([text])[0] for text in texts]


def prepare_vowpal_wabbit_regret(options, embeddings, audience_count, requests):
    """A request is an audience, its candidates, their rates and a uniform number. Returns the regret."""
    from vowpalwabbit import Workspace

    def run_rounds():
        workspace, rng = Workspace(f"--cb_explore_adf --quiet -b 22 {options}"), np.random.default_rng(0)
        shared, texts, examples = _parse_candidates(workspace, embeddings, audience_count)
        regret = 0.0
        for audience, items, rates, uniform in requests:
            request = [shared[audience], *map(examples.__getitem__, items)]
            probabilities = np.array(workspace.predict(request))
            index = min(np.searchsorted(probabilities.cumsum(), rng.random(), "right"), len(items) - 1)
            label = f"0:{-int(uniform < rates[index])}:{max(probabilities[index], 1e-6)}"
            (request[index + 1],) = workspace.parse([f"{label} {texts[items[index]]}"])
            workspace.learn(request)
            workspace.finish_example([request[index + 1]])
            regret += rates.max() - rates[index]
        return regret

    return run_rounds


def prepare_vowpal_wabbit_candidates(options, embeddings, audience_count, requests):
    """As above, but for timing: every example is parsed beforehand, labelled ones too."""
    from vowpalwabbit import Workspace

    workspace = Workspace(f"--cb_explore_adf --quiet -b 22 {options}")
    shared, texts, examples = _parse_candidates(workspace, embeddings, audience_count)
    labelled = [[workspace.parse([f"0:{cost}:0.5 {text}"])[0] for cost in (0, -1)] for text in texts]
    inputs = [[shared[audience], *map(examples.__getitem__, items)] for audience, items, _, _ in requests]

    def run_rounds():
        for request, (_, items, rates, uniform) in zip(inputs, requests, strict=True):
            cumulative = list(itertools.accumulate(workspace.predict(request)))
            index = min(bisect.bisect(cumulative, uniform * 1e3 % 1), len(items) - 1)
            example = labelled[items[index]][int(uniform < rates[index])]
            workspace.learn([*request[: index + 1], example, *request[index + 2 :]])
        return len(requests)

    return run_rounds


def start_workload(prepare, *arguments):
    """Return a workload that runs the prepared loop in a subprocess. The round trip takes microseconds."""
    process = subprocess.Popen([PYTHON, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)

    def send_request(request=None):
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)

    send_request((prepare.__name__, arguments))
    return send_request


def run_once(prepare, *arguments):
    """Return the result of the prepared loop, from a subprocess that then exits."""
    requests = pickle.dumps((prepare.__name__, arguments)) + pickle.dumps(None)
    replies = io.BytesIO(subprocess.check_output([PYTHON, __file__], input=requests))
    pickle.load(replies)
    return pickle.load(replies)


def serve_requests():
    warnings.simplefilter("ignore")
    name, arguments = pickle.load(sys.stdin.buffer)
    run_rounds, reply = globals()[name](*arguments), None
    while True:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()
        if not sys.stdin.buffer.peek():
            return
        pickle.load(sys.stdin.buffer)
        reply = run_rounds()


if __name__ == "__main__":
    serve_requests()
