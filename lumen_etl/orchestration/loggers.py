"""What a run prints. Dagster's event log, and so its UI, has every detail."""

import logging

import dagster as dg


class _Brief(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        details = getattr(record, "dagster_meta", {})
        return f"run {details.get('run_id', '')[:8]}: {details.get('orig_message') or record.getMessage()}"


@dg.logger
def brief_console(_: dg.InitLoggerContext) -> logging.Logger:
    logger, handler = logging.Logger("dagster"), logging.StreamHandler()
    handler.setLevel(logging.INFO)
    handler.setFormatter(_Brief())
    logger.addHandler(handler)
    return logger
