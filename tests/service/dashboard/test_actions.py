"""Each operation of the API, performed on the dashboard, and what the dashboard shows about it."""

import contextlib
import json
import os
import re
import sqlite3
import subprocess
import time
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

import kuji

pytestmark = pytest.mark.slow

JAPANESE = "春のセール"
LONG_HEADLINE = "Order before Friday and get {} on everything in the spring collection"
SECTIONS = ("Arms", "Targeting", "Data", "Settings", "Integration", "Results")
# Returns the problems of the page's layout, labels and colours.
PAGE_CHECK = """(isDark) => {
    const select = (query) => [...document.querySelectorAll(query)].filter((each) => each.checkVisibility());
    const isLight = (color) => color.match(/\\d+/)[0] > 128;
    const { color, backgroundColor } = getComputedStyle(document.body);
    return Object.entries({
        overflow: select("html, .table").some((each) => each.scrollWidth > each.clientWidth),
        unlabelled: select("input, select, textarea").some((each) => !each.labels.length && !each.ariaLabel),
        colors: isLight(color) !== isDark || isLight(backgroundColor) === isDark,
        figures: select(".figure img").some((each) => (getComputedStyle(each).filter !== "none") !== isDark),
        smallFigure: select(".figure img").some((each) => each.width < 0.4 * each.naturalWidth),
    }).filter(([, isPresent]) => isPresent).map(([name]) => name);
}"""


def get_status(server, path):
    return server.send_as_admin("GET", path).body


def run_commands(commands):
    strict_curl = 'curl() { command curl --fail --silent "$@"; }\n'
    subprocess.run(["bash", "-ec", strict_curl + commands], check=True, env=os.environ | {"no_proxy": "*"})


def check_page(page, label):
    for color_scheme in ("dark", "light"):
        page.emulate_media(color_scheme=color_scheme)
        assert page.evaluate(PAGE_CHECK, color_scheme == "dark") == [], (label, color_scheme)


def test_the_creation_form_explains_its_input_and_takes_every_setting(tab, server):
    page, name = tab.page, f"件名 {uuid.uuid4().hex[:8]}"
    tab.open_view(server, "~new")
    page.get_by_label("Name", exact=True).fill("A/B test")
    tab.expect_text("A name cannot contain “/”")
    page.get_by_label("Arms", exact=True).fill("Hello, world\nGoodbye")
    tab.expect_text("2 arms: “Hello, world”, “Goodbye”")
    tab.expand_details()
    tab.click_button("Add a metric")
    check_page(page, "creation")
    page.locator("[name=metricGoal]").select_option("lower")
    values = {
        "Name": name,
        "Arms": "a, b, c",
        "Reward": "amount",
        "Context fields that are categories": "device",
        "Its name": "unsubscribe",
        "Guardrail (% or amount)": "1.1",
        "Holdout (% of units)": "10",
        "The holdout gets": "a",
        "Caps": "b = 500",
        "Attributes, as JSON": json.dumps({arm: {"price": 9.5} for arm in "abc"}),
        "Policy": "thompson",
        "A unit keeps its arm": "7d",
        "History": {"name": "old.csv", "buffer": b"arm,device,spend\na,phone,3\na,phone,5\n"},
        "Its columns, if kuji asks": "reward = spend",
    }
    tab.submit_form("Create experiment", values, "Waiting for traffic")
    path = f"/v1/experiments/{quote(name)}"
    status = get_status(server, path)
    assert [(arm["name"], arm["cap"]) for arm in status["arms"]] == [("a", None), ("b", 500), ("c", None)]
    assert status["metrics"] == {"unsubscribe": {"type": "binary", "minimize": True, "guardrail": 0.011}}
    assert (status["holdout"], status["sticky"]) == ({"arm": "a", "share": 0.1}, "7d")
    estimates = server.send_as_admin("POST", f"{path}/estimates", {"context": {"device": "phone"}}).body
    assert estimates["estimates"][0]["count"] == 2
    tab.assert_no_side_effects(server)


def test_arms_and_caps_change_and_an_experiment_without_arms_says_so(tab, server):
    path = server.create_experiment(arms={"a": {"price": 1}, "b": {"price": 2}}, policy="random")
    server.post_as_client(f"{path}/decisions", [{"eligible": ["a"]}] * 3)
    tab.open_view(server, path, "arms")
    tab.submit_form(
        "Add", {"New arm": "b & c", "Its attributes": "price = 3", "Its cap (optional)": "0"}, "At its cap"
    )
    tab.submit_form("Correct", {"Arm to correct": "b", "New values": "price = 7.5"}, "price = 7.5")
    tab.submit_form("Retire", {"Arm to retire": "b"}, "2 live, 1 retired")
    tab.submit_form("Set cap", {"Arm to cap": "a", "Maximum decisions": "4"}, "3 of 4 used")
    expect(tab.page.locator("#heading .state")).to_have_text("Running")
    assert [server.post_as_client(f"{path}/decisions").status for _ in range(2)] == [200, 409]
    tab.expect_text("Nothing can be served.")
    expect(tab.page.locator("#heading .state")).to_have_text("Cannot serve")
    tab.submit_form("Bring back", {"Arm to bring back": "b"}, "Running")
    tab.submit_form("Finish", {"Final arm": "a"}, "The final arm is at its cap")
    tab.submit_form("Set cap", {"Arm to cap": "a"}, "Finished")
    assert server.post_as_client(f"{path}/decisions").body["arm"] == "a"
    tab.assert_no_side_effects(server)


def test_settings_change_by_keyboard_and_deletion_needs_the_name(tab, server):
    page, path = tab.page, server.create_experiment(policy="random", metrics={"bounce": {"minimize": True}})
    tab.open_view(server, path)
    for key in ["Tab"] * 7 + ["Enter"]:  # Pause, Resume, and five tabs
        page.keyboard.press(key)
    expect(page.locator("[aria-current]:focus")).to_have_text("Settings")
    page.keyboard.press("Tab")
    for key in ["Tab", "Tab", "5", "Enter"]:  # the table, and its field
        page.keyboard.press(key)
    tab.expect_text("At most 5%")
    tab.submit_form(
        "Change policy", {"New policy": "thompson", "Policy settings (optional)": "floor=0.1"}, "is now"
    )
    tab.submit_form("Set holdout", {"Share of new units (%)": "20", "The holdout gets": "b"}, "20% get b")
    tab.submit_form("Rebuild", {}, "Rebuilt.")
    status = get_status(server, path)
    assert (status["policy"], status["metrics"]["bounce"]["guardrail"]) == ("thompson:floor=0.1", 0.05)
    expect(page.locator("#changes td:nth-child(3)")).to_have_text(["holdout", "policy", "guardrail: bounce"])
    assert page.locator("#settings time").inner_text() == status["created"][:16].replace("T", " ") + " UTC"

    label = f"Type “{status['name']}” to confirm"
    tab.submit_form("Delete", {label: "yes"}, "Nothing was deleted")
    tab.submit_form("Delete", {label: status["name"]}, "Plan traffic")
    assert server.send_as_admin("GET", path).status == 404
    page.go_back()
    tab.expect_text("It may have been deleted")
    tab.assert_no_side_effects(server)


def test_files_are_uploaded_undone_and_downloaded(tab, server):
    path = server.create_experiment(arms=[JAPANESE, "b"], policy="random")
    server.post_as_client(f"{path}/decisions", [{"unit": f"u{index}"} for index in range(20)])
    tab.open_view(server, path, "data")
    tab.expand_details()
    events = {"name": "events.csv", "buffer": b"unit,event\nu1,click\nu2,open\nu3,click\nnobody,click\n"}
    tab.submit_form("Upload", {"File": events}, "--where")
    assert tab.page.locator("#importFile .error").inner_text().startswith("events.csv")
    tab.submit_form("Upload", {"Only these rows (--where)": "event=click"}, "(2 counted, 1 unknown)")
    assert tab.download_file("Download log").count(",1.0,pending") == 2
    tab.submit_form("Undo import 1", {}, "Undone")
    bounces = {"name": "bounces.csv", "buffer": b"unit,padding\n" + (b"u4," + b"x" * 500_000 + b"\n") * 9}
    tab.submit_form("Upload", {"File": bounces, "Its rows are": "cancel"}, "(1 cancelled, 8 duplicate)")
    tab.submit_form("Record", {"Unit or id": "u5"}, "Counted.")
    tab.submit_form(
        "Erase", {"Units to erase": "u6\nu7", "I understand that this cannot be undone": True}, "erased: 2"
    )
    log = tab.download_file("Download log")
    assert (log.startswith("\ufeffid,"), log.count("\n"), log.count(",1.0,pending")) == (True, 19, 1)
    assert JAPANESE in log
    tab.page.get_by_label("Format").select_option("json")
    assert json.loads(tab.download_file("Download report"))["cancelled"] == 1
    tab.assert_no_side_effects(server, "400")


def test_a_repeated_pause_stays_paused_and_applies_to_the_displayed_experiment(tab, server, wait_until):
    page, (first_path, second_path) = tab.page, (server.create_experiment(policy="random") for _ in range(2))
    tab.open_view(server, first_path, "arms")
    second_name = second_path.rpartition("/")[2]
    page.evaluate("name => { location.hash = name + '/arms' }", second_name)
    expect(page.locator("#view h1")).to_have_text(second_name)
    page.route("**/dashboard/**", lambda route: route.abort())
    page.go_back()
    tab.expect_text("What you see may be out of date")
    page.get_by_role("button", name="Pause").dblclick()
    wait_until(lambda: get_status(server, second_path)["state"] == "paused")
    assert get_status(server, first_path)["state"] == "running"

    page.unroute_all()
    expect(page.locator("#view h1")).not_to_have_text(second_name)
    page.get_by_role("button", name="Pause").click()
    tab.expect_text("refused until you resume")
    page.mouse.down()
    page.mouse.up()
    assert get_status(server, first_path)["state"] == "paused"
    assert sum(url.endswith(f"{first_path}/state") for url in tab.requests) == 1
    tab.submit_form("Resume", {}, "Running")


@pytest.mark.parametrize("reward", ["binary", "amount"])
def test_the_integration_code_stays_available_and_runs_as_pasted(tab, server, wait_until, reward):
    page, arms = tab.page, ["<b>it's</b>", "b"]
    path = server.create_experiment(arms=arms, policy="random", context={"it's": "category"}, reward=reward)
    server.post_as_client(f"{path}/decisions", {"context": {"it's": "x"}})
    tab.open_view(server, path, "integration")
    tab.expect_text("kuji keys --rotate client")
    page.get_by_label("Client key").fill(server.admin_key)
    tab.expect_text("Never put it in a page")
    page.get_by_label("Client key").fill(server.client_key)
    html, script, commands = page.locator("pre").all_text_contents()
    run_commands(commands)

    script = script.replace("createClient({", "createClient({ unit: 'other', timeout: 60_000,")
    site_html = f'{html.replace("kuji 1s", "kuji 60s")}<script type="module">{script}</script>'
    page.route(f"{server.url}/site", lambda route: route.fulfill(body=site_html, content_type="text/html"))
    page.add_init_script("addEventListener('click', (event) => event.preventDefault())")
    page.goto(f"{server.url}/site")
    assert page.locator("h1[data-kuji-arm]").inner_text() in arms
    page.locator("a, button").click()
    rewarded_pattern = r",(?:1\.0|9\.5),pending"
    wait_until(
        lambda: len(re.findall(rewarded_pattern, server.send_as_admin("GET", f"{path}/export").body)) == 3
    )


def test_every_page_of_a_complex_experiment_is_complete_and_readable(tab, server, clock, tmp_path):
    page, name = tab.page, f"complex-{uuid.uuid4().hex[:8]}"
    arms = [LONG_HEADLINE.format(offer) for offer in ("10% off", "20% off", "gifts")]
    clock.now = round((time.time() - 7 * 86_400) * 1e6)
    with kuji.Experiment.create(
        name,
        arms,
        window="1h",
        policy="random",
        context={"prefecture": str},
        metrics={"bounce": {"minimize": True, "guardrail": 0.1}},
        holdout={"arm": arms[0], "share": 0.2},
        seed=1,
        db=server.db,
    ) as experiment:
        for day in range(4):
            decisions = experiment.choose_many({"prefecture": [f"p{index % 47}" for index in range(1_500)]})
            rewarded_ids = decisions.filter(arm=arms[1])["id"][:: 2 if day < 2 else 20]
            experiment.reward_many({"decision_id": [*rewarded_ids, *decisions["id"][::7]]}, value=1)
            experiment.reward_many(
                {"decision_id": decisions.filter(arm=arms[2])["id"]}, value=1, metric="bounce"
            )
            clock.advance("1d")
    tab.open_view(server, name)
    for text in ("An arm has changed.", "Audiences are not split by 'prefecture'", "more than the holdout"):
        tab.expect_text(text)
    for section in SECTIONS:
        tab.open_section(section)
        if section == "Targeting":
            tab.submit_form("Find rules", {}, "cross-validation")
            tab.submit_form("Show shares", {"prefecture": "p1"}, "Shares and estimates")
            expect(page.locator("#queryModel-output td:nth-child(2)")).to_have_text(["60%", "40%", "0%"])
        if section == "Data":
            Path(tmp_path, "report.html").write_text(tab.download_file("Download report"), "utf-8")
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 700})
            if section == "Results":
                expect(page.locator("#report picture")).to_have_count(2 * (width == 390))
            check_page(page, (section, width))
    tab.open_section("Arms")
    tab.submit_form("Lift", {"Stopped arm": arms[2]}, "3 live.")
    page.get_by_role("link", name="All experiments").click()
    expect(page.locator("li", has_text=name)).to_contain_text("An arm has changed.")
    check_page(page, "overview")
    page.get_by_role("link", name="Plan traffic").click()
    plan_values = {"Present rate (%)": "19", "Lift to detect (%)": "5", "Decisions a day": "5000"}
    tab.submit_form(
        "Make the plan", plan_values, f"{kuji.plan_traffic(0.19, 0.05).decision_count:,} decisions"
    )
    check_page(page, "plan")
    tab.assert_no_side_effects(server)
    page.goto(Path(tmp_path, "report.html").as_uri())
    check_page(page, "saved report")


def test_an_experiment_with_candidates_is_created_served_capped_and_reported(tab, server):
    page, name = tab.page, f"feed-{uuid.uuid4().hex[:8]}"
    path = f"/v1/experiments/{name}"
    tab.open_view(server, "~new")
    tab.expand_details()
    values = {
        "Name": name,
        "No fixed arms: each request brings its candidates": True,
        "Category attributes": "section",
        "Vector attributes, with their lengths": "embedding = 2",
        "Context fields that are vectors": "taste = 2",
        "Window": "0.001",
        "Unit of time": "seconds",
        "Policy": "thompson",
    }
    tab.submit_form("Create experiment", values, "Waiting for traffic")
    tab.open_section("Integration")
    page.get_by_label("Client key").fill(server.client_key)
    script, commands = page.locator("pre").all_text_contents()
    run_commands(commands)
    script = re.sub(r'import (.*) from (".*")', r"const \1 = await import(\2)", script)
    script = script.replace("createClient({", "createClient({ timeout: 60_000,")
    assert (
        page.evaluate(f"async () => {{ {script}\n return decisions.map((each) => each.isDefault) }}")
        == [False] * 2
    )

    tab.open_section("Candidates")
    tab.submit_form("Set cap", {"Arm to cap": "item-0", "Maximum decisions": "1"}, "0 of 1 used")
    candidates = {
        f"item-{index}": {"section": "ab"[index % 2], "embedding": [index, 1]} for index in range(4)
    }
    query = {"context": {"taste": [0, 1]}, "candidates": candidates}
    for _ in range(20):
        slot = server.post_as_client(f"{path}/rankings", query | {"slot_count": 3}).body[0]
        server.post_as_client(f"{path}/rewards", {"id": slot["id"], "age": 60})
    tab.expect_text("1 of 1 used")
    expect(page.locator("#heading .state")).to_have_text("Running")
    tab.open_section("Targeting")
    tab.submit_form("Show shares", {"taste": "0, 1", "Candidates, as JSON": json.dumps(candidates)}, "item-3")
    expect(page.locator("#queryModel-output tr", has_text="item-0")).to_contain_text("0%")
    tab.open_section("Results")
    expect(page.get_by_role("region", name="Slots").locator("tbody tr")).to_have_count(3)
    tab.expect_text("section: a")
    for section in ("Results", "Candidates", "Data", "Settings"):
        tab.open_section(section)
        check_page(page, section)
    tab.assert_no_side_effects(server)


def test_a_damaged_experiment_can_be_deleted(tab, server):
    name = f"damaged-{uuid.uuid4().hex[:8]}"
    kuji.Experiment.create(name, ["a", "b"], window="1h", policy="random", db=server.db).close()
    with contextlib.closing(sqlite3.connect(server.db)) as connection, connection:
        connection.execute("UPDATE kuji_experiments SET settings = '{' WHERE name = ?", [name])
    tab.open_view(server, name)
    tab.submit_form("Delete", {f"Type “{name}” to confirm": name}, "Plan traffic")
    assert server.send_as_admin("GET", f"/v1/experiments/{name}").status == 404
