"""The browser client in Chromium, from another origin: clicks that navigate away, and the timeout."""

import contextlib
import functools
import http.server
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from playwright.sync_api import sync_playwright

import kuji

CLICK_COUNT, TIMEOUT_TRIAL_COUNT = 100, 5
CLIENT_KEY = "benchmark-client-key"
MANUAL = (Path(__file__).parents[1] / "docs/browser.md").read_text("utf-8")
HEADLINE_EXAMPLE = re.search(r"^```html\n(.*?)^```", MANUAL, re.M | re.S)[1]
# Records when the headline is parsed, and each text that a frame shows.
FRAME_RECORDER = """
    localStorage.removeItem("kuji:visitor");
    window.frames_ = [];
    (function recordFrame() {
        const headline = document.querySelector("h1");
        if (headline) window.parseTime ??= performance.now();
        const isVisible = headline?.checkVisibility({ visibilityProperty: true });
        if (isVisible && frames_.at(-1)?.text !== headline.textContent) {
            frames_.push({ text: headline.textContent, ms: performance.now() - parseTime });
        }
        requestAnimationFrame(recordFrame);
    })();
"""


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def start_server(stack, db, origin):
    command = [sys.executable, "-m", "kuji", "serve", "--db", db, "--port", "0", "--origin", origin]
    environment = os.environ | {"KUJI_CLIENT_KEY": CLIENT_KEY, "KUJI_ADMIN_KEY": "benchmark-admin-key"}
    process = stack.enter_context(
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    )
    stack.callback(process.kill)
    url = re.search(r"http://\S+", process.stdout.readline())[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        with contextlib.suppress(OSError), opener.open(f"{url}/healthz") as response:
            json.load(response)
            return process, url
        time.sleep(0.1)
    sys.exit("the server did not start within 60 seconds")


def load_headline(page, url):
    page.goto(url, wait_until="commit")
    return page.wait_for_function("window.frames_?.length && frames_").json_value()


def measure_clicks(page, site_url, experiment):
    flicker_count = 0
    for _ in range(CLICK_COUNT):
        flicker_count += len(load_headline(page, site_url)) > 1
        page.get_by_text("Sign up").click()
        page.wait_for_url("**/signup.html")
    time.sleep(1)
    log = experiment.log()
    print(
        f"{CLICK_COUNT} clicks that navigate away: {len(log)} decisions, {(log['reward_so_far'] == 1).sum()} "
        f"with one click, {experiment.status().duplicate} repeats ignored, {flicker_count} pages flickered"
    )


def measure_timeout(page, site_url, label):
    frames = [load_headline(page, site_url)[0] for _ in range(TIMEOUT_TRIAL_COUNT)]
    times = [frame["ms"] for frame in frames]
    texts = {frame["text"] for frame in frames}
    print(f"{label}: {texts} after {min(times):,.0f} to {max(times):,.0f} ms, with a timeout of 1,000 ms")


with contextlib.ExitStack() as stack:
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    db = str(directory / "kuji.db")
    experiment = stack.enter_context(
        kuji.Experiment.create("headline", ["One", "Two"], window="1h", policy="thompson", db=db)
    )
    site = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(QuietHandler, directory=directory)
    )
    threading.Thread(target=site.serve_forever, daemon=True).start()
    site_url = f"http://127.0.0.1:{site.server_port}"
    process, server_url = start_server(stack, db, site_url)
    html = HEADLINE_EXAMPLE.replace("https://kuji.example", server_url).replace("kuji_client_...", CLIENT_KEY)
    (directory / "index.html").write_text(html.replace("/signup", "/signup.html"), "utf-8")
    (directory / "signup.html").write_text("Thanks", "utf-8")

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    chromium = stack.enter_context(sync_playwright()).chromium
    browser = chromium.launch(executable_path=shutil.which("chromium"), args=flags)
    page = browser.new_page()
    page.add_init_script(FRAME_RECORDER)
    measure_clicks(page, site_url, experiment)

    process.send_signal(signal.SIGSTOP)
    measure_timeout(page, site_url, "Server suspended, script cached")
    page.goto(f"{site_url}/signup.html")
    process.send_signal(signal.SIGCONT)
    time.sleep(3)
    shown_count = (experiment.log()["decision_status"] != "cancelled").sum() - CLICK_COUNT
    print(f"Of those {TIMEOUT_TRIAL_COUNT} abandoned requests, {shown_count} count as shown")
    process.kill()
    measure_timeout(page, site_url, "Server stopped, script cached")
    page = browser.new_page()
    page.add_init_script(FRAME_RECORDER)
    measure_timeout(page, site_url, "Server stopped, script not cached")
