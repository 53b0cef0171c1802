"""The page in headless Chromium."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from eagle import Engine
from tests import tiny

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def ask(browser, url, prompt, tokens):
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("New tokens").fill(str(tokens))
    page.get_by_role("button", name="Run").click()
    page.locator("#verdict:not(:empty), #error:not(:empty)").wait_for()
    assert not errors
    assert all(request.startswith(url) for request in requests)
    return page


def test_both_sides_show_the_text_and_a_round_shows_its_tree(browser, engine, url):
    updates = list(engine.stream("abab", max_new_tokens=24))
    generation, page = updates[-1].generation, ask(browser, url, "abab", 24)
    assert page.text_content("#plain") == page.text_content("#drafted") == generation.text
    expect(page.locator("#verdict")).to_contain_text(f"length {generation.acceptance_length:.2f}, the same text")
    expect(page.locator("#plain-time")).to_contain_text(f"{len(generation.token_ids)} tokens in")
    assert page.locator("#plain .head").count() == 0
    assert page.locator("#drafted .head").count() == sum(round_.head for round_ in generation.rounds) > 0
    for number, round_ in enumerate(generation.rounds[:5], 1):
        page.locator("#round").fill(str(number))
        expect(page.locator("#tree rect")).to_have_count(round_.drafted + 1)
        expect(page.locator("#tree rect.won")).to_have_count(round_.accepted + 1)
    clickable = next(number for number, update in enumerate(updates) if number and update.text.strip())
    page.locator(f"#drafted [data-round='{clickable}']").dispatch_event("click")
    expect(page.locator("#round")).to_have_value(str(clickable))


def test_both_sides_run_under_a_cache_budget_that_holds_only_one(browser, engine, start_server):
    small = Engine(engine.target, engine.head, replace(engine.settings, cache_gib=0.0004))
    url = start_server(small)
    page = ask(browser, url, "abab", 24)
    assert page.text_content("#plain") == page.text_content("#drafted") == engine.generate("abab").text
    assert "decode.cache_gib" in ask(browser, url, "abab", 200).text_content("#error")


def test_markup_in_an_answer_or_an_error_stays_text(browser, start_server):
    stock, answer = tiny.reciter("é€😀 日本<img src=x onerror=alert(1)>")
    target = tiny.target(stock)
    url = start_server(Engine(target, tiny.head(target)))
    page = ask(browser, url, "hello", 64)
    assert (page.text_content("#drafted"), page.locator("img").count()) == (answer, 0)
    assert "no room in the target's context" in ask(browser, url, "<b>x</b>" * 100, 4).text_content("#error")


def test_the_page_asks_for_the_key(browser, engine, start_server):
    page = ask(browser, start_server(engine, api_key="sesame"), "abab", 4)
    page.get_by_label("API key").fill("sesame")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#verdict")).to_contain_text("the same text")
