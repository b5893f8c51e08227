"""The forms that open under the explorer's path box."""

from ckptlab.widgets.drawers.browser import FolderBrowser
from ckptlab.widgets.drawers.hints import HintForm
from ckptlab.widgets.drawers.report import ReportForm

__all__ = ["FolderBrowser", "HintForm", "ReportForm"]
