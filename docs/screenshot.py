"""Takes screenshots of a running server's page, in light and dark, on a desktop and a phone.

It chats, and puts each model to sleep and wakes it. Needs Playwright, and chromium on PATH.
"""

import argparse
import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, ViewportSize, expect, sync_playwright

DESKTOP: ViewportSize = {"width": 1280, "height": 760}
PHONE: ViewportSize = {"width": 390, "height": 800}
PROMPT = "Write a short Python function that tests whether a number is prime."
PAUSE_MS = 3000
PATIENCE_MS = 600_000


def move_chart(page: Page) -> None:
    """Toggles each model twice, which leaves it as it was if there is room."""
    buttons = page.get_by_role("list", name="Models").get_by_role("button").all()
    for button in buttons * 2:
        page.wait_for_timeout(PAUSE_MS)
        button.click()
        expect(button).to_be_enabled(timeout=PATIENCE_MS)


def chat(page: Page, prompt: str) -> None:
    options = page.get_by_role("button", name="Options")
    options.click()
    page.get_by_label("Temperature").fill("0")
    options.click()
    page.get_by_label("Message").fill(prompt)
    page.get_by_label("Message").press("Enter")
    expect(page.get_by_role("button", name="Send")).to_be_visible(timeout=PATIENCE_MS)
    if error := page.locator("#chat-error").inner_text():
        sys.exit(error)
    page.get_by_label("Message").blur()
    page.wait_for_timeout(PAUSE_MS)


def capture(page: Page, folder: Path, name: str) -> None:
    page.mouse.move(0, 0)
    page.emulate_media(color_scheme="light")
    page.screenshot(path=folder / f"{name}-light.png")
    page.emulate_media(color_scheme="dark")
    page.screenshot(path=folder / f"{name}-dark.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="the one to chat with; the first by default")
    parser.add_argument("--prompt", default=PROMPT)
    arguments = parser.parse_args()
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport=DESKTOP, device_scale_factor=2)
        page.goto(arguments.url)
        model = page.get_by_label("Model", exact=True)
        expect(model).not_to_have_value("")
        if arguments.model:
            model.select_option(arguments.model)
        move_chart(page)
        chat(page, arguments.prompt)

        capture(page, arguments.folder, "desktop")
        page.set_viewport_size(PHONE)
        capture(page, arguments.folder, "phone-chat")
        page.get_by_role("button", name="Memory").click()
        capture(page, arguments.folder, "phone-memory")


if __name__ == "__main__":
    main()
