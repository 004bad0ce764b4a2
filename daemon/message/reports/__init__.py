"""Reads bounces, delay warnings and complaints. Pure: bytes in, a report out."""

from daemon.message.reports.model import Kind, RecipientReport, Report
from daemon.message.reports.reader import read_report

__all__ = ["Kind", "RecipientReport", "Report", "read_report"]
