"""Drives the web page in the Chromium that is on PATH."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from common import ECHO, ECHOED, MODEL, OVERLONG, STORY, post
from playwright.sync_api import expect, sync_playwright

CHAT = "**/v1/chat/completions"
PHONE = {"width": 360, "height": 740}
KEY = "open-sesame"

MARKDOWN = f"""\
# Title

**Bold** &amp; `a < b`, and [a link][far].

1. One

2. Two

| Name | {"Wide" * 40} |
|---|--:|
| a | 1 |

```python
print("{"long " * 40}")
```

{"unbroken" * 40}

[far]: https://example.com/
"""

HOSTILE = """\
<script>window.ran = true</script>

Inline <img src="x" onerror="window.ran = true"> and &lt;b&gt;escaped&lt;/b&gt;.

[one](javascript:window.ran=true) [two](JaVa&#83;cript:window.ran=true) [three](data:text/html,x)
<javascript:window.ran=true> [four](/memory) ![picture](https://example.com/picture.png)

```"><iframe>
</code><iframe></iframe>
```
"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.fail("chromium is not on PATH; see .ci/page")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextmanager
def visit(browser, url):
    """Fails if the page logs an error, or asks another origin for anything."""
    errors, requested = [], []

    def log(message):
        # Chromium logs every refusal, and some tests ask for one.
        if message.type == "error" and not re.search(r"status of 40[01]\b", message.text):
            errors.append(message.text)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("console", log)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requested.append(request.url))
        page.goto(url)
        yield page
    assert errors == []
    assert [address for address in requested if not address.startswith(f"{url}/")] == []


@pytest.fixture
def page(browser, url):
    with visit(browser, url) as opened:
        expect(opened.locator("#model option")).to_have_text([MODEL])
        yield opened


def send(page, text):
    """Returns the answer's element."""
    if not page.get_by_label("Temperature").is_visible():
        page.get_by_role("button", name="Options").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".answer").last


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def reply_with(page, *events):
    """Answers in the model's place."""
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def test_chat_gives_the_answer_and_its_speed(page):
    answer = send(page, ECHO)
    expect(answer.locator("> .markdown")).to_contain_text(ECHOED)
    expect(answer.locator(".figures")).to_have_text(re.compile(r"^[\d.]+\stokens/s.+first\stoken"))

    page.get_by_label("System prompt").fill("Be brief.")
    reply_with(page, delta(content="Yes."))
    with page.expect_request(CHAT) as sent:
        send(page, "Sure?")
    roles = [message["role"] for message in sent.value.post_data_json["messages"]]
    assert roles == ["system", "user", "assistant", "user"]

    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("article")).to_have_count(0)


def test_shift_enter_and_composition_do_not_send(page):
    message = page.get_by_label("Message")
    message.fill("line")
    message.press("Shift+Enter")
    message.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(message).to_have_value("line\n")


def test_stop_ends_the_stream(page):
    def never_end(route):
        route.continue_(post_data={**route.request.post_data_json, "ignore_eos": True})

    page.route(CHAT, never_end)
    answer = send(page, STORY)
    expect(answer.locator(".figures")).to_contain_text("tokens/s")
    with page.expect_event("requestfailed", lambda request: request.method == "POST"):
        page.get_by_role("button", name="Stop").click()
    expect(answer.locator(".figures")).to_contain_text("Stopped")
    expect(answer.locator("> .markdown")).not_to_be_empty()
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_a_refused_message_is_not_lost(page):
    send(page, OVERLONG)
    expect(page.locator("#chat-error")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value(OVERLONG)
    expect(page.get_by_role("article")).to_have_count(0)


def test_a_late_failure_keeps_the_answer_so_far(page):
    reply_with(page, delta(content="So far"), {"error": {"message": "the device failed"}})
    answer = send(page, "Go on.")
    expect(page.locator("#chat-error")).to_have_text("the device failed")
    expect(answer).to_contain_text("So far")


def test_the_chart_follows_sleep_and_wake(page, url):
    def wait_for_weights(shown):
        """Looks for the model's weights along the chart's right edge."""
        probe = """([label, shown]) => {
            const chart = document.getElementById("chart");
            const area = [...chart.children].find((path) => path.textContent === label);
            const { width, height } = chart.getBoundingClientRect();
            const edge = Array.from({ length: height }, (_, y) => new DOMPoint(width - 1, y));
            return edge.some((point) => area?.isPointInFill(point)) === shown;
        }"""
        for _ in range(100):
            if page.evaluate(probe, [f"{MODEL}: weights", shown]):
                return
            page.wait_for_timeout(200)
        pytest.fail(f"the weights are {'not' if shown else 'still'} in the chart")

    post(f"{url}/models/wake", model=MODEL)
    wait_for_weights(True)
    page.get_by_role("button", name=f"Sleep {MODEL}").click()
    wait_for_weights(False)
    page.get_by_role("button", name=f"Wake {MODEL}").click()
    wait_for_weights(True)


def test_markdown_and_reasoning_are_rendered(page):
    reply_with(page, delta(), delta(reasoning_content="Hmm."), delta(content=MARKDOWN))
    answer = send(page, "Show off.")
    expect(answer.get_by_role("heading", name="Title")).to_be_visible()
    expect(answer.locator("p:has(strong)")).to_have_text("Bold & a < b, and a link.")
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/")
    expect(answer.locator("ol > li")).to_have_text(["One", "Two"])
    expect(answer.get_by_role("cell")).to_have_text(["a", "1"])

    expect(answer.get_by_text("Hmm.")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("Hmm.")).to_be_visible()

    answer.get_by_role("button", name="Copy").click()
    expect(answer.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == f'print("{"long " * 40}")'


def test_markdown_in_pieces_looks_as_it_does_whole(page):
    script = """async (text) => {
        const { MarkdownStream } = await import("./page/markdown.js");
        window.stream = new MarkdownStream();
        document.getElementById("turns").append(stream.element);
        for (const piece of text.match(/\\d|.{1,40}|\\n/g)) {
            stream.append(piece);
            await new Promise((resolve) => setTimeout(resolve, 35));
        }
    }"""
    page.evaluate(script, MARKDOWN.split("[far]:")[0] + "End")
    expect(page.locator(".markdown")).to_contain_text("End")
    in_pieces = page.evaluate("stream.element.innerHTML")
    assert in_pieces == page.evaluate("stream.finish(), stream.element.innerHTML")


def test_hostile_output_stays_text(page):
    reply_with(page, delta(reasoning_content=HOSTILE), delta(content=HOSTILE))
    answer = send(page, HOSTILE)
    content = answer.locator("> .markdown")
    expect(content).to_contain_text("<script>window.ran = true</script>")
    expect(content).to_contain_text('<img src="x" onerror="window.ran = true"> and <b>escaped</b>')
    expect(page.locator("#turns").locator("script, img, iframe, b, [onerror]")).to_have_count(0)
    expect(content.locator("a")).to_have_text(["picture"])
    expect(content.locator("a")).to_have_attribute("rel", "noopener noreferrer")
    assert page.evaluate("window.ran") is None


def test_a_phone_needs_no_sideways_scrolling(page):
    def overflowing():
        return page.locator("html, #scroller, #composer, .pool").evaluate_all(
            "boxes => boxes.filter((b) => b.scrollWidth > b.clientWidth).map((b) => b.tagName)"
        )

    page.set_viewport_size(PHONE)
    reply_with(page, delta(content=MARKDOWN))
    expect(send(page, "unbroken" * 40).get_by_role("table")).to_be_visible()
    assert overflowing() == []
    page.get_by_role("button", name="Memory").click()
    expect(page.locator("#chart")).to_be_in_viewport()
    assert overflowing() == []


def test_the_page_asks_for_the_key_once(browser, serve):
    with serve(MODEL, "--device", "cpu", "--api-key", KEY) as url, visit(browser, url) as page:
        key = page.get_by_label("API key")
        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("refused")
        key.fill(KEY)
        key.press("Enter")
        expect(page.get_by_label("Model", exact=True)).to_have_value(MODEL)

        page.reload()
        expect(page.get_by_label("Model", exact=True)).to_have_value(MODEL)
        expect(send(page, ECHO)).to_contain_text(ECHOED)
