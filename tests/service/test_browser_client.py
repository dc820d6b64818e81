"""kuji.js in Chromium, on pages of another origin."""

import contextlib
import csv
import http.server
import io
import re
import socket
import threading
from importlib.resources import files
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

MANUAL = (Path(__file__).parents[2] / "docs/browser.md").read_text("utf-8")
(HEADLINE_EXAMPLE,) = re.findall(r"^```html\n(.*?)^```", MANUAL, re.M | re.S)
MODULE_EXAMPLE, RANKING_EXAMPLE, BEACON_EXAMPLE = re.findall(r"^```js\n(.*?)^```", MANUAL, re.M | re.S)
DEFAULT_HEADLINE = "Our usual headline"
ARMS = ["<img src=x onerror=alert(1)>", "<b>春のセール</b>"]
TIMEOUT_MS = 60_000
# Records each distinct headline that is visible in a frame.
FRAME_RECORDER = """
    window.visibleTexts = [];
    (function recordFrame() {
        const headline = document.querySelector("h1");
        const isVisible = headline?.checkVisibility({ visibilityProperty: true });
        const text = headline?.textContent;
        if (isVisible && visibleTexts.at(-1) !== text) visibleTexts.push(text);
        requestAnimationFrame(recordFrame);
    })();
"""


class SiteHandler(http.server.BaseHTTPRequestHandler):
    """Serves the site's pages, and under /proxy forwards to kuji with the fault that a test has set."""

    def do_GET(self):
        if self.path.startswith("/proxy/"):
            self.server.script_gate.wait()
            self.send_text(self.server.kuji.send_request("GET", "/kuji.js").body, "text/javascript")
        else:
            self.send_text("<!doctype html>" + self.server.pages.get(self.path, ""), "text/html")

    def do_POST(self):
        site, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        route = self.path.rpartition("/")[2]
        fault = site.faults[route].pop(0) if site.faults.get(route) else None
        if fault == "drop request":
            return self.send_text("Bad Gateway", "text/html", 502)
        with contextlib.closing(site.kuji.open_connection()) as connection:
            connection.request("POST", self.path.removeprefix("/proxy"), body, {"Content-Type": "text/plain"})
            response = connection.getresponse()
            text = response.read().decode()
        if fault == "drop response":
            return self.send_text("Bad Gateway", "text/html", 502)
        if fault == "delay response":
            site.response_gate.wait()
        return self.send_text(text, "application/json", response.status)

    def send_text(self, text, media_type, status=200):
        with contextlib.suppress(ConnectionError):  # the page has aborted the request
            head = f"HTTP/1.0 {status} -\r\nContent-Type: {media_type}; charset=utf-8\r\n\r\n"
            self.wfile.write((head + text).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def running_site(start_server):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SiteHandler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        site.url = f"http://127.0.0.1:{site.server_port}"
        site.kuji = start_server("--origin", site.url, "--max-amount", "100")
        yield site
        site.shutdown()


@pytest.fixture
def site(running_site):
    running_site.pages, running_site.faults = {}, {}
    running_site.script_gate, running_site.response_gate = threading.Event(), threading.Event()
    running_site.script_gate.set()
    yield running_site
    running_site.script_gate.set()
    running_site.response_gate.set()


class Visit:
    """A new visitor, and a new experiment."""

    def __init__(self, site, page):
        self.site, self.page, self.server = site, page, site.kuji
        self.create_experiment(arms=ARMS)

    def create_experiment(self, **settings):
        self.path = self.server.create_experiment(policy="thompson", **settings)
        self.name = self.path.rpartition("/")[2]

    def fill_example(self, example, server_url=None):
        example = example.replace("https://kuji.example", server_url or self.server.url)
        example = example.replace("kuji_client_...", self.server.client_key)
        return re.sub(r'(?<=["/])headline(?=["/])', self.name, example)

    def open_page(self, html, server_url=None):
        self.site.pages["/"] = self.fill_example(html, server_url)
        self.page.goto(self.site.url, wait_until="domcontentloaded")

    def open_headline_page(self, server_url=None, timeout="60s"):
        self.open_page(HEADLINE_EXAMPLE.replace("kuji 1s", f"kuji {timeout}"), server_url)

    def open_client_page(self, options=""):
        """Define `client`, which goes through the proxy, and `experiment`."""
        self.open_page(f"""<script src="/proxy/kuji.js"></script><script>
            var client = kuji.createClient({{ key: "kuji_client_...", timeout: {TIMEOUT_MS}, {options} }});
            var experiment = "headline";
        </script>""")

    def read_log(self, *columns):
        log = self.server.send_as_admin("GET", f"{self.path}/export?raw=true").body
        return [tuple(row[column] for column in columns) for row in csv.DictReader(io.StringIO(log))]

    def wait_for_visible_texts(self):
        return self.page.wait_for_function("visibleTexts.length && visibleTexts").json_value()


@pytest.fixture
def visit(site, browser):
    with contextlib.closing(browser.new_context()) as context:
        page, errors, urls = context.new_page(), [], []
        page.set_default_timeout(TIMEOUT_MS)
        page.add_init_script(FRAME_RECORDER)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: urls.append(request.url))
        yield Visit(site, page)
        assert errors == []
        assert not any(site.kuji.client_key in url for url in urls)
        assert site.kuji.output.count(site.kuji.client_key) == 1  # where it was first printed
        assert context.cookies() == []


def test_the_headline_example_shows_one_arm_as_text_and_keeps_it(visit, wait_until):
    visit.site.pages["/signup"] = visit.fill_example(HEADLINE_EXAMPLE.partition("<h1")[0])
    visit.open_headline_page()
    (arm,) = visit.wait_for_visible_texts()
    assert arm in ARMS
    visit.page.reload()
    assert visit.wait_for_visible_texts() == [arm]
    visit.page.get_by_text("Sign up").click()
    wait_until(lambda: visit.read_log("arm", "reward_so_far") == [(arm, "1.0")])
    visit.page.wait_for_function("location.pathname == '/signup' && localStorage.length == 1")


def test_clicks_that_navigate_away_are_stored_once_without_any_storage(visit, wait_until):
    """benchmarks/browser.py does this 100 times."""
    visit.create_experiment(reward="amount")
    script = MODULE_EXAMPLE.replace('..." }', '...", unit: null }').replace("500", str(TIMEOUT_MS))
    for sender in (
        "decision.reward({ value: 7 })",
        f"{{ {BEACON_EXAMPLE.replace('.id', '.id, value: 7')} }}",
    ) * 3:
        page_script = script.replace("decision.reward()", sender)
        visit.open_page(f'<h1></h1><a href="/next">Go</a><script type="module">{page_script}</script>')
        expect(visit.page.locator("h1")).not_to_be_empty(timeout=TIMEOUT_MS)
        visit.page.get_by_text("Go").click()
        visit.page.wait_for_url("**/next")
    wait_until(lambda: visit.read_log("unit", "reward_so_far") == [("", "7.0")] * 6)
    assert visit.page.evaluate("localStorage.length + sessionStorage.length") == 0


def test_the_ranking_example_rewards_the_slot_that_was_clicked(visit, wait_until):
    visit.create_experiment(arms=None, attributes={"section": "str"})
    visit.open_client_page()
    script = RANKING_EXAMPLE.replace('"feed"', "experiment")
    visit.page.evaluate(f"async () => {{ document.body.innerHTML = '<nav></nav>'; {script} }}")
    first_arm, second_arm = visit.page.locator("nav a").all_text_contents()
    visit.page.get_by_text(second_arm).click()
    expected_rows = [("1", first_arm, "0.0"), ("2", second_arm, "1.0")]
    wait_until(lambda: sorted(visit.read_log("slot", "arm", "reward_so_far")) == expected_rows)
    visit.open_client_page()
    assert visit.page.evaluate("arm => client.reward(experiment, { arm })", first_arm) == "counted"


def test_an_abandoned_ranking_cancels_every_slot_also_with_a_large_body(visit, wait_until):
    visit.create_experiment(arms=None, attributes={"embedding": 384})
    visit.open_client_page(f'url: "{visit.server.url}"')
    visit.page.evaluate("""() => {
        const createVector = () => Array.from({ length: 384 }, Math.random);
        const createItem = (_, index) => [`item-${index}`, { embedding: createVector() }];
        const candidates = Object.fromEntries(Array.from({ length: 20 }, createItem));
        const originalFetch = fetch;
        window.fetch = (url, options) => originalFetch(url, options).then(() => new Promise(() => {}));
        client.rank(experiment, 3, { candidates });
    }""")
    wait_until(lambda: visit.read_log("arm"))
    visit.page.goto(f"{visit.site.url}/next")
    wait_until(lambda: visit.read_log("decision_status") == [("cancelled",)] * 3)


def test_a_traced_request_passes_the_preflight(visit):
    visit.open_page("")
    headers = {"authorization": f"Bearer {visit.server.client_key}", "traceparent": "00-1-2-01"}
    post_script = "async ([url, headers]) => (await fetch(url, { method: 'POST', headers })).status"
    assert visit.page.evaluate(post_script, [f"{visit.server.url}{visit.path}/decisions", headers]) == 200


def test_a_stopped_server_leaves_the_default(visit):
    with socket.socket() as closed_socket:  # bound but not listening, so connections are refused
        closed_socket.bind(("127.0.0.1", 0))
        stopped_url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        visit.open_headline_page(stopped_url, timeout="100ms")
        assert visit.wait_for_visible_texts() == [DEFAULT_HEADLINE]
        visit.open_client_page(f'url: "{stopped_url}"')
        ranking = visit.page.evaluate("client.rank(experiment, 2, { default: [3, 2, 1], timeout: 50 })")
    assert [(each["arm"], each["id"], each["isDefault"]) for each in ranking] == [
        (3, None, True),
        (2, None, True),
    ]


def test_a_script_that_loads_after_the_timeout_decides_nothing(visit):
    visit.site.script_gate.clear()
    visit.open_headline_page(f"{visit.site.url}/proxy", timeout="100ms")
    visit.wait_for_visible_texts()
    visit.site.script_gate.set()
    expect(visit.page.locator("h1")).to_have_attribute("data-kuji-arm", "", timeout=TIMEOUT_MS)
    assert (visit.wait_for_visible_texts(), visit.read_log("arm")) == ([DEFAULT_HEADLINE], [])


def test_a_decision_that_times_out_is_cancelled_and_takes_no_reward(visit, wait_until):
    visit.site.faults["decisions"] = ["delay response"]
    visit.open_client_page()
    visit.page.clock.install()
    visit.page.evaluate("void (window.pending = client.choose(experiment, { default: 'plain' }))")
    wait_until(lambda: visit.read_log("arm"))
    visit.page.clock.fast_forward(TIMEOUT_MS)
    outcome_script = """async () => {
        const decision = await pending;
        return [decision.arm, await decision.reward(), await client.reward(experiment)];
    }"""
    assert visit.page.evaluate(outcome_script) == ["plain", "skipped", "skipped"]
    assert visit.page.evaluate("client.choose(experiment)")["arm"] in ARMS
    assert visit.read_log("decision_status") == [("cancelled",), ("pending",)]


def test_leaving_before_the_reply_cancels_the_decision(visit, wait_until):
    visit.site.faults["decisions"] = ["delay response"]
    visit.open_headline_page(f"{visit.site.url}/proxy")
    wait_until(lambda: visit.read_log("arm"))
    visit.page.goto(f"{visit.site.url}/next")
    wait_until(lambda: visit.read_log("decision_status") == [("cancelled",)])


def test_a_prerendered_page_decides_only_once_it_is_shown(visit):
    visit.open_client_page()
    request_count, is_default = visit.page.evaluate("""async () => {
        const countRequests = () =>
            performance.getEntries().filter((each) => /decisions/.test(each.name)).length;
        Object.defineProperty(document, "prerendering", { value: true });
        const pending = client.choose(experiment);
        await new Promise((resolve) => setTimeout(resolve, 200));
        const prerenderCount = countRequests();
        document.dispatchEvent(new Event("prerenderingchange"));
        return [prerenderCount, (await pending).isDefault];
    }""")
    assert (request_count, is_default) == (0, False)


def test_lost_replies_are_retried_and_count_once(visit):
    visit.create_experiment(reward="amount", sticky=False)
    visit.site.faults = {"decisions": ["drop response"], "rewards": ["drop response"]}
    visit.open_client_page('unit: "user-17"')
    statuses = visit.page.evaluate("""async () => {
        const decision = await client.choose(experiment);
        const statuses = [];
        for (const value of [30, 12, 60, 101]) statuses.push(await decision.reward({ value }));
        return statuses;
    }""")
    assert statuses == ["duplicate", "counted", "refused", "failed"]
    assert visit.read_log("unit", "reward_so_far") == [("user-17", "42.0")]
    assert visit.page.evaluate("localStorage.length") == 0


def test_the_next_page_delivers_a_reward_that_failed(visit, wait_until):
    visit.site.faults["rewards"] = ["drop request"] * 10
    visit.open_client_page()
    visit.page.evaluate("client.choose(experiment).then((decision) => void decision.reward())")
    wait_until(lambda: len(visit.site.faults["rewards"]) < 10)
    visit.page.goto(f"{visit.site.url}/next")
    assert visit.read_log("reward_so_far") == [("0.0",)]
    visit.site.faults.clear()
    visit.open_client_page()
    wait_until(lambda: visit.read_log("reward_so_far") == [("1.0",)])


def test_attributes_context_and_metrics_work_on_later_elements_with_blocked_storage(visit, wait_until):
    visit.create_experiment(
        arms={"a": {"title": "A"}, "b": {"title": "B"}}, context={"device": "category"}, metrics={"share": {}}
    )
    visit.page.add_init_script("Object.defineProperty(window, 'localStorage', { get() { throw Error() } })")
    visit.open_page(
        f'<script src="/proxy/kuji.js" data-key="kuji_client_..." data-timeout="{TIMEOUT_MS}"></script><body>'
    )
    html = """<button data-kuji="headline" data-kuji-text="title" data-kuji-context='{"device": "phone"}'
        data-kuji-reward="headline" data-kuji-metric="share">Default</button>"""
    visit.page.evaluate("html => { document.body.innerHTML = html }", visit.fill_example(html))
    button = visit.page.locator("button[data-kuji-arm]")
    button.click()
    expected_row = (button.inner_text().lower(), "phone", "0.0", "1.0")
    wait_until(lambda: visit.read_log("arm", "device", "reward_so_far", "share_so_far") == [expected_row])


def test_the_declarations_name_every_member_and_the_admin_key_is_refused(visit):
    declarations = (files("kuji.service.browser") / "kuji.d.ts").read_text("utf-8")
    visit.server.send_as_admin("PUT", f"{visit.path}/state", {"state": "paused"})
    visit.open_client_page()
    for interface, expression in (("Client", "client"), ("Decision", "await client.choose(experiment)")):
        body = re.search(rf"interface {interface}\b.*?^}}", declarations, re.M | re.S)[0]
        declared_names = set(re.findall(r"^  (?:readonly )?(\w+)", body, re.M))
        assert set(visit.page.evaluate(f"async () => Object.keys({expression})")) == declared_names
    with pytest.raises(Exception, match="key is the admin key"):
        visit.page.evaluate("key => kuji.createClient({ key })", visit.server.admin_key)
