"""One headless Chromium for each environment process, which can reach no network.

It is never left running: the process closes it as it ends, and the process's keeper kills whatever
remains (see `workers/user_code/keeper.py`).
"""

import shutil
from typing import Any

from rlvlm.errors import UserError
from rlvlm.plugins.calling import exit_actions, user_loop

try:
    from playwright.async_api import Browser, BrowserContext, Playwright, async_playwright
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
    "--disable-partial-raster",  # Or equal pages could differ by a pixel.
]

_playwright: Playwright | None = None
_browser: Browser | None = None


async def new_context(**options: Any) -> BrowserContext:
    """A window that shares no page, cookie or storage with earlier ones."""
    global _playwright, _browser
    if not (_browser and _browser.is_connected()):
        path = next(filter(None, map(shutil.which, NAMES)), None)
        if not path:
            raise UserError(
                f"env.factory needs Chromium, and none of {', '.join(NAMES)} is on the PATH. "
                "On Debian: apt-get install chromium."
            )
        if not _playwright:
            _playwright = await async_playwright().start()
            exit_actions.append(lambda: user_loop().run_until_complete(stop()))
        _browser = await _playwright.chromium.launch(executable_path=path, args=_FLAGS)
    return await _browser.new_context(offline=True, accept_downloads=False, **options)


async def stop() -> None:
    """Also deletes the browser's profile, which killing it would leave in TMPDIR."""
    global _playwright, _browser
    playwright, _playwright, _browser = _playwright, None, None
    if playwright:
        await playwright.stop()
