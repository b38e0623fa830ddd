"""The browser envs and their Chromium driver.

Notes and the messages of `BrowserCommandError` are part of observations, so their text is fixed.
"""
