"""One headless Chromium for each environment process, which can reach no network.

It is never left running: the process closes it as it ends, and the process's keeper kills whatever
remains (see `workers/user_code/keeper.py`).
"""

import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from rlvlm.errors import UserError
from rlvlm.plugins.calling import exit_actions, user_loop

try:
    from playwright.async_api import Browser, Error, Page, Playwright, async_playwright
except ImportError:
    raise UserError("env.factory needs playwright: pip install 'rlvlm[browser]'.") from None

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-gpu",  # The GPUs are the model's.
    "--disable-smooth-scrolling",
    "--disable-partial-raster",  # Or equal pages could differ by a pixel.
]

_playwright: Playwright | None = None
_browser: Browser | None = None
#: A window's width and height in CSS pixels, and the screenshot's pixels for each of those.
Window = tuple[int, int, float]
_idle: dict[Window, list[Page]] = defaultdict(list)


async def take_page(window: Window) -> Page:
    """An idle page if there is one, since opening a window takes longer than a short episode.

    Going to an address gives it a new document, whose clock is that of `clock.js`.
    """
    if _idle[window]:
        page = _idle[window].pop()
        with suppress(Error):  # It may have crashed while it was idle, or its browser may have.
            await page.mouse.move(0, 0)  # Or what lay under the last click would be highlighted.
            return page
    browser = await _running_browser()
    page = await browser.new_page(
        viewport={"width": window[0], "height": window[1]},
        device_scale_factor=window[2],
        offline=True,
        accept_downloads=False,
        permissions=["clipboard-write"],
        locale="en-US",
        timezone_id="UTC",
    )
    page.set_default_timeout(0)  # env.timeout_s applies instead.
    await page.add_init_script(path=Path(__file__).with_name("clock.js"))
    await page.mouse.move(0, 0)
    return page


def give_back(page: Page, window: Window) -> None:
    _idle[window].append(page)


async def _running_browser() -> Browser:
    global _playwright, _browser
    if not (_browser and _browser.is_connected()):
        _idle.clear()
        if not _playwright:
            _playwright = await async_playwright().start()
            exit_actions.append(lambda: user_loop().run_until_complete(stop()))
        names = *NAMES, _playwright.chromium.executable_path
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            raise UserError(
                f"env.factory needs Chromium, and none of {', '.join(NAMES)} is on the PATH. Run "
                "`apt-get install chromium` on Debian, or `playwright install chromium`."
            )
        _browser = await _playwright.chromium.launch(executable_path=path, args=_FLAGS)
    return _browser


async def stop() -> None:
    """Also deletes the browser's profile, which killing it would leave in TMPDIR."""
    global _playwright, _browser
    playwright, _playwright, _browser = _playwright, None, None
    if playwright:
        await playwright.stop()
