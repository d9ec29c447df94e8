"""Browser tests of the playground, with the real server and processes and with stub models."""

# ruff: noqa: F811
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

pytest.importorskip("starlette", reason="needs the playground extra")
expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect

from browser import DESKTOP, PHONE, browser, has_horizontal_overflow, visit  # noqa: E402, F401
from nextword_bench.playground.model_process import ModelProcess  # noqa: E402
from playground_server import make_fake_process, serve_processes  # noqa: E402
from playground_stubs import MARKUP, StubModelService, fail_to_load  # noqa: E402

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@contextmanager
def serve_models(**models):
    with ExitStack() as stack:
        processes = [stack.enter_context(closing(ModelProcess(*model))) for model in models.items()]
        yield stack.enter_context(serve_processes(processes))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slow")
    with serve_models(
        broken=fail_to_load, fast=StubModelService, slow=partial(StubModelService, directory)
    ) as address:
        yield SimpleNamespace(
            address=address, block_file=directory / "block", request_log=directory / "requests.log"
        )


@pytest.fixture(scope="module")
def shared_page(browser):
    return browser.new_page(viewport=DESKTOP)


@pytest.fixture
def page(site, shared_page):
    """Load the playground in the shared page, which is much faster than opening a new one."""
    shared_page.goto(site.address)
    expect_first_word(shared_page, "fast", "after0")
    expect_first_word(shared_page, "slow", "after0")
    expect(shared_page.locator("#tab-model")).to_have_value("fast")
    site.request_log.write_text("")
    yield shared_page
    site.block_file.unlink(missing_ok=True)
    assert not shared_page.page_errors()


def locate_in_panel(page, model, selector):
    return page.get_by_role("region", name=model, exact=True).locator(selector)


def expect_first_word(page, model, first_word):
    expect(locate_in_panel(page, model, "ol[aria-busy=false] bdi").first).to_have_text(first_word)


def set_text(page, text):
    """Set the text area to `text`, in which "|" marks the cursor or both ends of a selection."""
    start, end = text.index("|"), len(text[: text.rindex("|")].replace("|", ""))
    page.locator("#text").evaluate(
        """(textArea, [value, start, end]) => {
            textArea.value = value;
            textArea.setSelectionRange(start, end);
        }""",
        [text.replace("|", ""), start, end],
    )


def type_keys(page, keys):
    """Type `keys`, in which a tab character presses Tab."""
    for index, text in enumerate(keys.split("\t")):
        if index:
            page.keyboard.press("Tab")
        if text:
            page.keyboard.type(text)


def expect_text(page, text):
    expect(page.locator("#text")).to_have_value(text)


def poll_until(page, condition):
    """Poll `condition` a fixed number of times, so that a stalled machine does not cause a timeout."""
    for _ in range(3000):
        if condition():
            return
        page.wait_for_timeout(10)
    pytest.fail("the condition did not become true")


def block_slow_model(site, page, text):
    """Enter `text`, and wait until the slow model is blocked on it."""
    site.block_file.touch()
    page.fill("#text", text)
    poll_until(page, lambda: text in site.request_log.read_text().splitlines())


def delay_next_response(page, path):
    """Delay the next response from `path` until `deliver()` is called, even if the request is aborted."""
    page.evaluate(
        """path => {
            const originalFetch = window.fetch;
            window.deliver = null;
            window.fetch = async (url, options) => {
                if (url !== path) return originalFetch(url, options);
                window.fetch = originalFetch;
                const body = await (await originalFetch(url, {...options, signal: null})).blob();
                await new Promise(resolve => window.deliver = resolve);
                return new Response(body);
            };
        }""",
        path,
    )


def record_first_words(page, model):
    locate_in_panel(page, model, "ol").evaluate("""list => {
        window.seen = [];
        new MutationObserver(() => seen.push(list.querySelector("bdi").textContent))
            .observe(list, {childList: true, subtree: true});
    }""")


def test_slow_model_blocks_no_other_and_stale_results_are_dropped(site, page):
    record_first_words(page, "slow")
    block_slow_model(site, page, "a")
    for length in range(2, 10):  # more than a browser has connections
        page.keyboard.type("a")
        expect_first_word(page, "fast", f"after{length}")
    expect(locate_in_panel(page, "fast", ".tokens")).to_have_text("1")
    locate_in_panel(page, "slow", "li button").first.click()  # a word for an earlier text
    site.block_file.unlink()
    expect_first_word(page, "slow", "after9")
    assert set(page.evaluate("seen")) == {"after9"}
    assert site.request_log.read_text().split() == ["a", "a" * 9]
    expect(page.locator("#status")).to_contain_text("slow no longer suggests “after0”")
    expect_text(page, "a" * 9)


def test_delayed_response_does_not_replace_newer_one(page):
    record_first_words(page, "fast")
    delay_next_response(page, "predictions")
    page.keyboard.type("a")
    poll_until(page, lambda: page.evaluate("!!deliver"))
    page.keyboard.type("b")
    expect_first_word(page, "fast", "after2")
    page.evaluate("deliver()")
    page.keyboard.type("c")
    expect_first_word(page, "fast", "after3")
    assert set(page.evaluate("seen")) == {"after2", "after3"}


def test_model_is_usable_while_another_loads_or_crashes(visit, tmp_path):
    (tmp_path / "block").touch()
    with serve_models(loading=partial(StubModelService, tmp_path), fast=StubModelService) as address:
        page = visit(address)
        page.fill("#text", "abcd")
        expect_first_word(page, "fast", "after4")
        expect(locate_in_panel(page, "loading", ".latency")).to_have_text("Loading…")
        (tmp_path / "block").unlink()
        expect_first_word(page, "loading", "after4")
        page.fill("#text", "die")
        expect(locate_in_panel(page, "loading", ".error")).to_contain_text("the model's process exited")
        expect(page.locator("#tab-model")).to_have_value("fast")
        expect_first_word(page, "fast", "after3")


def test_page_reconnects_to_restarted_server(visit):
    with serve_processes([make_fake_process("one"), make_fake_process("two")]) as address:
        page = visit(address)
        expect_first_word(page, "one", "one")
        expect(locate_in_panel(page, "one", "dd")).to_have_text(["0", "∞", "1"])
    port = urlsplit(address).port
    type_keys(page, "a \tb")
    expect(page.get_by_role("alert")).to_contain_text("not responding")
    expect_text(page, "a b")
    with serve_processes([make_fake_process("one"), make_fake_process("two")], port):
        expect_first_word(page, "two", "two")  # without a keystroke
        expect(page.get_by_role("alert")).to_be_empty()
        page.select_option("#tab-model", "two")
        page.route("**/models", lambda route: None)  # polling no longer detects a restart
    with serve_processes(list(map(make_fake_process, ["three", "two", "one"])), port):
        page.keyboard.type(" ")
        expect(page.locator("h2")).to_have_text(["three", "two", "one"])
        expect(page.locator("ol bdi")).to_have_text(["three", "two", "one"])
        expect(page.locator("#tab-model")).to_have_value("two")


def test_sliders_update_bars_without_model_request(site, page):
    probabilities = locate_in_panel(page, "fast", ".sampling")
    expect(probabilities).to_have_text(["40.0%", "30.0%", "20.0%", "10.0%"])
    page.get_by_label("Temperature").fill("0.5")
    expect(probabilities).to_have_text(["53.3%", "30.0%", "13.3%", "3.3%"])
    delay_next_response(page, "sample")
    page.get_by_label("Top-k").fill("3")
    poll_until(page, lambda: page.evaluate("!!deliver"))
    page.get_by_label("Top-p").fill("0.85")  # of the three that top-k left, two hold 86%
    expect(probabilities).to_have_text(["64.0%", "36.0%", "0%", "0%"])
    page.evaluate("deliver()")
    page.wait_for_timeout(50)
    expect(probabilities).to_have_text(["64.0%", "36.0%", "0%", "0%"])
    assert locate_in_panel(page, "fast", ".bar").first.evaluate(
        "bar => parseFloat(bar.style.width)"
    ) == pytest.approx(64)
    expect(locate_in_panel(page, "fast", ".model")).to_have_text(["20.0%", "15.0%", "10.0%", "5.0%"])
    assert not site.request_log.read_text()


def test_ties_and_extreme_probabilities_are_explained(page):
    probabilities, note = locate_in_panel(page, "fast", ".sampling"), locate_in_panel(page, "fast", ".tie")
    page.fill("#text", "tie")
    page.get_by_label("Top-k").fill("2")
    expect(probabilities).to_have_text(["40.0%", "20.0%", "20.0%", "20.0%"])
    expect(note).to_contain_text("Top-k is 2, but 4 words remain")
    page.get_by_label("Top-p").fill("0.5")
    expect(note).to_contain_text("Top-p is reached among tied words")
    page.fill("#text", "rare")
    expect(locate_in_panel(page, "fast", ".model")).to_have_text([">99.9%", "<0.01%"])
    expect(probabilities).to_have_text(["100%", "0%"])
    expect(note).to_be_empty()


def test_click_tab_and_button_insert_word(page):
    text = page.locator("#text")
    text.fill("🙂 sé")
    expect_first_word(page, "fast", "after4")
    locate_in_panel(page, "fast", "li button").nth(1).click()
    expect(text).to_have_value("🙂 second ")
    page.keyboard.press("Backspace")
    page.keyboard.type(",")
    page.keyboard.press("Tab")
    expect(text).to_have_value("🙂 second, after10 ")
    page.get_by_label("Top-k").fill("1")
    locate_in_panel(page, "slow", ".sample").press("Enter")
    expect(text).to_have_value("🙂 second, after10 after18 ")
    expect(locate_in_panel(page, "slow", ".sample")).to_be_focused()
    expect(locate_in_panel(page, "fast", "dd")).to_have_text(["1.6 × 10⁻¹¹", "6.21", "4"])


def test_undo_reverts_one_word_and_restores_cursor(page):
    type_keys(page, "your su\t")
    expect_text(page, "your after7 ")
    type_keys(page, "\tx")
    expect_text(page, "your after7 after12 x")
    for expected in ("your after7 after12 ", "your after7 ", "your su"):
        page.keyboard.press("ControlOrMeta+z")
        expect_text(page, expected)
    page.keyboard.type("cc")
    expect_text(page, "your succ")

    set_text(page, "one su|pport end")
    page.keyboard.press("Tab")
    expect_text(page, "one after6 end")
    for key in ("ControlOrMeta+z", "ControlOrMeta+Shift+z", "ControlOrMeta+z", "x"):
        page.keyboard.press(key)
    expect_text(page, "one suxpport end")


def test_inserted_words_are_spaced_like_typed_ones(page):
    for text, keys, expected in [
        ("sup|port us", "\t", "after3 us"),
        ("do|n't go", "\t", "after2 go"),
        ("a |su|pport b", "\t", "a after2 b"),
        ("a |b", "\t", "a after2 b"),
        ("50%|", "\t", "50% after4 "),
        ("3.|", "\t", "3.5 "),
        ("he|, friends", "\t", "after2, friends"),
        ("(|)", "\t\tx", "(after1 after8 x)"),
        ('"|" b', "\t", '"after1" b'),
        ("|", "\t, b", "after0, b"),
        ('"|', '\t"\t.', '"after1" after9.'),
        ("|", '\t"b', 'after0 "b'),
        ("|", "\t b", "after0 b"),
        ("a| b", "\t,", "after1, b"),
    ]:
        set_text(page, text)
        type_keys(page, keys)
        expect_text(page, expected)
    set_text(page, "b|")
    page.keyboard.press("Tab")
    expect_text(page, "after1 ")
    page.keyboard.type("?")  # with no pending word
    expect_text(page, "after1?")


def test_text_area_scrolls_to_inserted_word(page):
    text_area = page.locator("#text")
    set_text(page, "line\n" * 20 + "|")
    text_area.evaluate("textArea => textArea.scrollTop = 0")
    locate_in_panel(page, "fast", "li button").nth(1).click()
    expect_text(page, "line\n" * 20 + "second ")
    assert text_area.evaluate("area => area.scrollHeight - area.scrollTop - area.clientHeight") <= 1
    set_text(page, "|" + "\nline" * 20)
    text_area.evaluate("textArea => textArea.scrollTop = textArea.scrollHeight")
    locate_in_panel(page, "fast", "li button").nth(1).click()
    expect_text(page, "second " + "\nline" * 20)
    assert text_area.evaluate("textArea => textArea.scrollTop") == 0


def test_input_is_queued_until_slow_model_responds(site, page):
    page.keyboard.press("Escape")
    expect(page.get_by_label("Temperature")).to_be_focused()
    page.select_option("#tab-model", "slow")
    page.get_by_label("Top-k").fill("1")
    block_slow_model(site, page, "ab ")
    type_keys(page, "\t\t, cx")
    page.keyboard.press("Backspace")
    page.keyboard.press("Enter")
    locate_in_panel(page, "slow", ".sample").dblclick()
    locate_in_panel(page, "slow", "li button").nth(1).click()
    expect(page.locator("#status")).to_have_text("Waiting for slow: TabTab, c↵SampleSamplesecond Cancel")
    expect_text(page, "ab ")
    site.block_file.unlink()
    expect_text(page, "ab after3 after10, c\nafter21 after29 second ")
    expect(page.locator("#status")).to_be_empty()


def test_canceling_pending_words_keeps_typed_text(site, page):
    page.select_option("#tab-model", "slow")
    block_slow_model(site, page, "ab ")
    type_keys(page, "\tc")
    page.keyboard.press("Escape")
    expect_text(page, "ab c")
    type_keys(page, "\td")
    page.keyboard.press("Home")
    page.keyboard.type("e")
    expect_text(page, "eab cd")
    type_keys(page, "\tf")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Pending words were canceled.")
    site.block_file.unlink()
    expect_first_word(page, "slow", "after2")
    expect_text(page, "efab cd")


def test_errors_are_shown_and_cleared(page):
    expect(locate_in_panel(page, "broken", ".error")).to_have_text("no such model; check its name")
    expect(locate_in_panel(page, "broken", ".sample")).to_be_disabled()
    expect(page.locator("option[value=broken]")).to_be_disabled()
    page.fill("#text", "zzz")
    page.keyboard.press("Tab")
    expect(page.locator("#status")).to_have_text("No word was inserted: fast has no suggestion.")
    page.fill("#text", "raise")
    expect(locate_in_panel(page, "fast", ".error")).to_have_text("RuntimeError: out of order")
    expect(locate_in_panel(page, "fast", ".sample")).to_be_disabled()
    page.fill("#text", "a" * 10_001)
    expect(page.get_by_role("alert")).to_contain_text("shorten it to 10,000")
    page.keyboard.press("Tab")
    expect(page.locator("#status")).to_have_text("No word was inserted.")
    page.fill("#text", "a")
    expect_first_word(page, "fast", "after1")
    expect(locate_in_panel(page, "fast", ".error")).to_be_empty()
    expect(locate_in_panel(page, "fast", ".sample")).to_be_enabled()
    expect(page.get_by_role("alert")).to_be_empty()


def test_phone_layout_escapes_markup_and_loads_only_local_resources(site, visit):
    page = visit(site.address, viewport=PHONE, color_scheme="dark")
    expect(locate_in_panel(page, "fast", "bdi").last).to_have_text(MARKUP)
    expect(locate_in_panel(page, "fast", "bdi").last).to_be_hidden()
    page.get_by_label("Show all words").check()
    expect(locate_in_panel(page, "fast", "bdi").last).to_be_visible()
    assert not has_horizontal_overflow(page)
    resource_urls = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert resource_urls
    assert all(address.startswith(site.address) for address in resource_urls)
