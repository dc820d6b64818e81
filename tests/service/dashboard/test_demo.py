"""`kuji serve --demo`."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from kuji.cli import main
from kuji.service.demo.traffic import TRUE_RATES

pytestmark = pytest.mark.slow


def test_the_demo_page_uses_the_client_and_leads_to_a_learning_experiment(tab, start_server, wait_until):
    server = start_server("--demo")
    page, path = tab.page, "/v1/experiments/headline"
    page.goto(re.search(r"Open (\S+)", server.output)[1])
    while not page.locator("h1[data-kuji-arm]").get_attribute("data-kuji-arm"):  # a busy machine timed out
        page.reload()
    assert page.locator("h1").inner_text() in TRUE_RATES
    page.get_by_role("link", name="Watch it learn").click()
    expect(page.locator("#view h1")).to_have_text("headline")
    tab.expect_text("You won't believe this coffee is stopped by a guardrail")

    def compute_share(device, arm):
        query = {"context": {"device": device}}
        return server.send_as_admin("POST", f"{path}/shares", query).body["shares"][arm]

    wait_until(lambda: compute_share("phone", "Fresh coffee in two taps") > 0.6)
    database_path = Path(re.search(r"Serving (\S+)", server.output)[1])
    server.process.terminate()
    assert server.process.wait() == 0
    assert not database_path.parent.exists()


def test_the_demo_takes_no_database_and_other_servers_have_no_demo_page(server, capsys):
    assert main(["serve", "--demo", "--db", server.db]) != 0
    assert "temporary database" in capsys.readouterr().err
    assert server.send_request("GET", "/demo").status == 401
