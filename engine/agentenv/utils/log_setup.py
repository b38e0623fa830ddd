"""Configures the `agentenv` logger."""

import logging
import sys

logger = logging.getLogger("agentenv")


class _FallbackHandler(logging.Handler):
    """Prints to stderr unless the application has installed a log handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers and len(logger.handlers) == 1:
            print(f"agentenv: {self.format(record)}", file=sys.stderr)


_handler = _FallbackHandler()


def configure_logging(level: str | None) -> None:
    """Install the fallback handler and set `level`. None keeps an existing level, or sets INFO."""
    logger.addHandler(_handler)
    if level or not logger.level:
        logger.setLevel((level or "info").upper())
