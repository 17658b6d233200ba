"""Statistics of transfers, requests and engine steps."""

from kvferry.telemetry.requests import RequestRecord
from kvferry.telemetry.step_report import format_table, merge_dir
from kvferry.telemetry.steps import StepStats
from kvferry.telemetry.transfers import TransferStats

__all__ = ["RequestRecord", "StepStats", "TransferStats", "format_table", "merge_dir"]
