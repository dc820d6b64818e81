"""Send the `ads` scenario's visitors and clicks to `kuji serve`, and watch it learn on the dashboard."""

import argparse
import json
import os
import random
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from http import HTTPStatus

import kuji

VISITORS_PER_SECOND = 2_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--key", default=os.environ.get("KUJI_ADMIN_KEY"), help="by default KUJI_ADMIN_KEY")
parser.add_argument("--name", default="ads", help="a second run with the same name continues the first")
parser.add_argument("--seconds", type=int, default=60)
options = parser.parse_args()
if not options.key:
    parser.error("give the admin key that 'kuji serve' showed, in --key or KUJI_ADMIN_KEY")


def post_json(path, body, *, ignored_status=None):
    headers = {"Authorization": f"Bearer {options.key}", "Content-Type": "application/json"}
    url = f"{options.url.rstrip('/')}/v1/experiments{urllib.parse.quote(path)}"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:  # the error owns the open response
            if error.code != ignored_status:
                sys.exit(f"The server answered {error.code}: {error.read().decode()}")
    except OSError as error:
        sys.exit(f"No answer from {options.url}: is 'kuji serve' running? ({error})")


# The true click rates, which the server never sees.
scenario = kuji.Scenario.load("ads")
true_rates = {(audience, arm): rate for audience, arm, rate in scenario.rates.rows()}
arms = kuji.combinations(**scenario.settings.attributes)
audiences = scenario.settings.context["audience"]
uniform_rate = sum(true_rates.values()) / len(true_rates)
optimal_rate = sum(max(true_rates[audience, arm] for arm in arms) for audience in audiences) / len(audiences)

settings = {"name": options.name, "arms": arms, "context": {"audience": "category"}, "window": "2s"}
post_json("", settings, ignored_status=HTTPStatus.CONFLICT)  # the experiment may exist already
print(f"Watch {options.name!r} at {options.url}")
print(
    f"Random ads get {uniform_rate:.2%} clicks, and the best ad for each audience {optimal_rate:.2%}.",
    flush=True,
)

for second in range(1, options.seconds + 1):
    start_time = time.monotonic()
    visitor_audiences = random.choices(audiences, k=VISITORS_PER_SECOND)
    requests = [{"context": {"audience": audience}} for audience in visitor_audiences]
    decisions = post_json(f"/{options.name}/decisions", requests)
    rates_by_id = {
        decision["id"]: true_rates[audience, decision["arm"]]
        for audience, decision in zip(visitor_audiences, decisions, strict=True)
    }
    # Only clicks are sent: a decision without a reward counts as 0 when its window closes.
    clicks = [{"id": decision_id} for decision_id, rate in rates_by_id.items() if random.random() < rate]
    post_json(f"/{options.name}/rewards", clicks)
    if second == 1 or second % 5 == 0:
        mean_rate = sum(rates_by_id.values()) / VISITORS_PER_SECOND
        visitor_count = second * VISITORS_PER_SECOND
        print(f"{visitor_count:>9,} visitors: the ads now shown get {mean_rate:.2%}", flush=True)
    if second < options.seconds:
        time.sleep(max(0, start_time + 1 - time.monotonic()))
