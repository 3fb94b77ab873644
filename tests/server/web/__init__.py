"""The page, driven in browsers. This is a package so that its modules can share one Chromium."""
