"""The dashboard in a real browser."""

import asyncio
import base64
import contextlib
import hashlib
import http.server
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import psutil
import pytest
from playwright.sync_api import expect

import kuji
from kuji.experiments.db.database import Database
from kuji.plots import report as figures
from kuji.service import keys
from kuji.service.dashboard import verdicts
from kuji.service.dashboard.worker import RenderWorker

SCRIPT, JAPANESE, MATHTEXT = "<script>alert(1)</script>", "春のセール", "$x^$"
IDIOMORPH_SHA256 = {"0.8.0": "e1e2c7dbd606233d302bac48074fd1307c15609b77ea485c18f1b13d6be67c14"}


@pytest.fixture(scope="module", autouse=True)
def dedicated_server(start_server):
    """It starts while the other tests run."""
    return start_server(wait=False)


def test_only_the_admin_key_signs_in(tab, server):
    tab.page.goto(server.url)
    tab.sign_in("鍵")
    tab.expect_text("That key is not right")
    tab.sign_in(server.client_key)
    tab.expect_text("That is the client key")
    tab.sign_in(server.admin_key)
    tab.expect_text("New experiment")
    tab.page.reload()
    tab.click_button("Sign out")
    expect(tab.page.locator("#view")).to_be_empty()
    assert tab.page.evaluate("sessionStorage.length + localStorage.length") == 0
    tab.assert_no_side_effects(server, "401", "403")


def test_results_fit_a_phone_and_names_are_escaped(tab, server):
    page, arms = tab.page, [SCRIPT, JAPANESE, MATHTEXT, "long" * 30]
    path = server.create_experiment(arms=arms, window="1ms", policy="random", context={"device": "category"})
    requests = [{"context": {"device": device}} for device in ("phone", SCRIPT) * 200]
    start_time = time.time()  # before every decision, so no click is late
    decisions = server.post_as_client(f"{path}/decisions", requests).body
    clicks = [
        {"id": decision["id"], "at": start_time} for decision in decisions if decision["arm"] == JAPANESE
    ]
    server.post_as_client(f"{path}/rewards", [*clicks, clicks[0], {"unit": "nobody"}])
    tab.open_view(server, path)
    tab.expect_text(f"{JAPANESE} is the winner.")
    assert page.locator("#tallies .number").all_inner_texts() == ["400", "0", "0", "1", "1"]
    arm_cells = page.get_by_role("region", name="All arms").locator("td:first-child")
    assert sorted(arm_cells.all_text_contents()) == sorted(arms)
    audiences = page.get_by_role("region", name="Best arm for each audience")
    expect(audiences.locator("td:first-child")).to_have_text([f"device={SCRIPT}", "device=phone"])
    expect(audiences.locator("td:nth-child(2)")).to_have_text([JAPANESE, JAPANESE])
    assert page.locator("#view script").count() == 0
    png = base64.b64decode(page.locator("#report img").first.get_attribute("src").partition(",")[2])
    assert int.from_bytes(png[16:20]) < 2 * 375  # the width: rendered narrow, not scaled down
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.get_by_role("link", name="All experiments").click()
    expect(page.locator("li", has_text=path.rpartition("/")[2])).to_contain_text(f"{JAPANESE} is the winner.")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    tab.assert_no_side_effects(server)


def test_cancellations_of_one_arm_raise_an_alarm(tab, server):
    path = server.create_experiment(window="1ms", policy="random")
    decisions = server.post_as_client(f"{path}/decisions", [{}] * 400).body
    server.post_as_client(
        f"{path}/cancellations", [{"id": decision["id"]} for decision in decisions if decision["arm"] == "a"]
    )
    tab.open_view(server, path)
    tab.expect_text("Alarm. Traffic mismatch")
    tab.assert_no_side_effects(server)


def test_refreshing_keeps_typing_focus_and_scroll_and_stops_while_hidden(tab, server):
    page, path = tab.page, server.create_experiment(arms=[1, 2, 3])
    server.post_as_client(f"{path}/decisions")
    tab.open_view(server, path, "arms")
    page.get_by_label("Final arm").select_option("3")
    field = page.get_by_label("New arm")
    field.press_sequentially("4")
    top = field.bounding_box()["y"]
    server.send_as_admin("DELETE", f"{path}/arms?arm=1")
    server.send_as_admin("PUT", f"{path}/state", {"state": "paused"})
    tab.expect_text("refused until you resume")
    assert field.bounding_box()["y"] == pytest.approx(top, abs=1)
    assert page.get_by_label("Final arm").input_value() == "3"
    page.keyboard.type("2\n")
    tab.expect_text("3 live, 1 retired")
    assert server.send_as_admin("GET", path).body["arms"][-1]["name"] == 42

    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        window.fetch = () => new Promise(() => window.fetchCount++);
        window.fetchCount = 0;
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.clock.install()
    for hidden, expected_count in ((True, 0), (False, 1)):  # no fetch may overlap the unresolved one
        page.evaluate(set_hidden, hidden)
        page.clock.run_for(10_000)
        assert page.evaluate("window.fetchCount") == expected_count
    tab.assert_no_side_effects(server)


def refresh_with_changed_html(tab):
    """Make the next view differ from the displayed one in every element, and wait until it is morphed."""
    tab.page.evaluate("""() => {
        for (const element of document.querySelectorAll("#view *")) element.dataset.stale = "";
    }""")

    def ignore_etag(route):
        headers = {name: value for name, value in route.request.headers.items() if name != "if-none-match"}
        route.continue_(headers=headers)

    tab.page.route("**/dashboard/*", ignore_etag)
    expect(tab.page.locator("#view [data-stale]:not([data-preserve], [data-preserve] *)")).to_have_count(0)


def test_refreshing_keeps_the_state_of_the_creation_form(tab, server):
    page = tab.page
    tab.open_view(server, "~new")
    values = {"Name": "n", "Arms": "a\na", "Window": "3", "Unit of time": "days"}
    page.get_by_label("Lower is better").check()
    tab.submit_form("Create experiment", values, "'a' is listed twice")
    page.get_by_text("what you know").click()
    page.get_by_label("that are categories").press_sequentially("devce")
    for _ in range(2):
        page.keyboard.press("ArrowLeft")
    refresh_with_changed_html(tab)
    page.keyboard.type("i")
    assert {label: page.get_by_label(label, exact=True).input_value() for label in values} == values
    assert page.get_by_label("that are categories").input_value() == "device"
    assert page.get_by_label("Lower is better").is_checked()
    tab.expect_text("'a' is listed twice")
    tab.assert_no_side_effects(server, "400")


def test_inserting_a_notice_keeps_table_scroll_and_button_focus(tab, server):
    page, path = tab.page, server.create_experiment(arms=list(range(40)), policy="random")
    page.set_viewport_size({"width": 1280, "height": 700})
    tab.open_view(server, path, "arms")
    table = page.get_by_role("region", name="Arms")
    table.evaluate("table => { table.scrollTop = 5 }")
    page.get_by_role("button", name="Pause").press("Enter")
    tab.expect_text("refused until you resume")
    assert table.evaluate("table => table.scrollTop") == 5
    assert page.evaluate("document.activeElement.textContent") == "Pause"
    tab.assert_no_side_effects(server)


def test_idiomorph_is_the_unmodified_pinned_release_with_its_licence(server):
    vendor = files("kuji.service.dashboard") / "vendor"
    version = json.loads((vendor / "package.json").read_text("utf-8"))["dependencies"]["idiomorph"]
    script = server.send_request("GET", "/assets/idiomorph.js").body
    assert hashlib.sha256(script.encode()).hexdigest() == IDIOMORPH_SHA256[version]
    assert "Zero-Clause BSD" in (vendor / "idiomorph/LICENSE").read_text("utf-8")


def test_a_cross_site_page_changes_nothing(tab, server):
    path = server.create_experiment()
    target = f"{server.url}{path}/arms"
    html = f"""<form method="post" enctype="text/plain" action="{target}">
        <input name='{{"name": "x' value='"}}'><button>Go</button></form>"""

    class FormPageHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + html.encode())

    tab.open_view(server, path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FormPageHandler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        tab.page.goto(f"http://127.0.0.1:{site.server_port}")  # in the tab that is signed in
        site.shutdown()
    post_script = """([url, options]) => fetch(url, { method: "POST", body: '{"name": "x"}', ...options })
        .then((response) => response.type, () => "refused")"""
    assert tab.page.evaluate(post_script, [target, {"mode": "no-cors", "credentials": "include"}]) == "opaque"
    with_key = {"headers": {"authorization": f"Bearer {server.admin_key}"}}
    assert tab.page.evaluate(post_script, [target, with_key]) == "refused"
    tab.click_button("Go")
    tab.expect_text("requests from this origin are refused")
    assert [arm["name"] for arm in server.send_as_admin("GET", path).body["arms"]] == ["a", "b"]


def test_empty_server_worker_crash_key_rotation_and_shutdown(tab, dedicated_server, wait_until):
    server = dedicated_server.wait_until_ready()

    def find_render_worker():
        children = psutil.Process(server.process.pid).children()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                if "--multiprocessing-fork" in child.cmdline():
                    return child
        return None

    tab.open_view(server)
    tab.expect_text(f"curl {server.url}/v1/experiments")
    assert find_render_worker() is None
    server.create_experiment(policy="random")
    first_worker = wait_until(find_render_worker)
    first_worker.kill()
    with contextlib.closing(Database(server.db)) as database:
        server.admin_key = keys.rotate_keys(database, ["admin"])["admin"]
    tab.expect_text("The key no longer works")
    tab.sign_in(server.admin_key)
    tab.expect_text("There are no outcomes yet")
    second_worker = find_render_worker()
    assert second_worker != first_worker
    assert second_worker.nice() > psutil.Process().nice()

    server.process.kill()
    tab.expect_text("The server is not answering")

    def has_exited():
        with contextlib.suppress(psutil.NoSuchProcess):
            return second_worker.status() == psutil.STATUS_ZOMBIE
        return True

    assert wait_until(has_exited)


@pytest.fixture
def verdicts_db(tmp_path, monkeypatch):
    """A database for `verdicts`, in this process."""
    monkeypatch.setattr(verdicts, "_entries_by_id", {})
    yield (db := str(tmp_path / "kuji.db"))
    verdicts._get_database(db).close()


def test_figures_are_drawn_again_only_for_new_outcomes_and_nothing_is_written(
    verdicts_db, clock, monkeypatch
):
    drawn_figures, plot_arm_rates = [], figures.plot_arm_rates

    def plot_and_record(*arguments, **options):
        drawn_figures.append(plot_arm_rates(*arguments, **options))
        return drawn_figures[-1]

    monkeypatch.setattr(figures, "plot_arm_rates", plot_and_record)
    with kuji.Experiment.create(
        "e", [JAPANESE, MATHTEXT], window="1h", policy="random", db=verdicts_db
    ) as experiment:
        experiment.choose_many(500)
        clock.advance("2h")
        experiment.choose()
        monkeypatch.setattr(verdicts._get_database(verdicts_db), "begin_write", None)
        verdicts.render_verdict(verdicts_db, "e", None, True)
        experiment.reward(experiment.choose())
        assert "2 decisions are pending" in verdicts.render_verdict(verdicts_db, "e", None, True).html
        assert len(drawn_figures) == 1
        clock.advance("2h")
        assert "Where the traffic went" in verdicts.render_verdict(verdicts_db, "e", None, True).html
        assert len(drawn_figures) == 2
    names = {label.get_text(): label.get_parse_math() for label in drawn_figures[0].axes[0].texts}
    assert names == {JAPANESE: False, MATHTEXT: False}


def test_more_than_300_arms_get_a_report(verdicts_db):
    with kuji.Experiment.create("e", range(301), window="1h", policy="random", db=verdicts_db):
        assert "no outcomes yet" in verdicts.render_verdict(verdicts_db, "e", None, False).explanation
        assert verdicts.collect_verdicts(verdicts_db)["e"].headline == "No verdict."


def test_one_failing_report_leaves_the_other_headlines(verdicts_db, monkeypatch):
    for name in ("intact", "faulty"):
        kuji.Experiment.create(name, ["a", "b"], window="1h", policy="random", db=verdicts_db).close()
    monkeypatch.setattr(verdicts._get_cache_entries(verdicts_db)["faulty"], "refresh_report", lambda: 1 / 0)
    assert list(verdicts.collect_verdicts(verdicts_db)) == ["intact"]


def test_concurrent_requests_share_one_call_and_can_time_out(monkeypatch):
    async def request_results():
        worker, calls, future = RenderWorker(), [], asyncio.Future()
        monkeypatch.setattr(worker, "_execute_call", lambda call: calls.append(call) or future)
        results = await asyncio.gather(*(worker.get_result(str, "e", timeout_seconds=0) for _ in range(5)))
        assert [(result.value, result.is_refreshing) for result in results] == [(None, True)] * 5
        future.set_result("figure")
        assert (await worker.get_result(str, "e", timeout_seconds=60)).value == "figure"
        assert len(calls) == 1

    with ThreadPoolExecutor() as executor:  # Playwright owns this thread's event loop
        executor.submit(asyncio.run, request_results()).result()
