"""Puts the page together: template, style, scripts, and the Report as JSON.

A user's text enters the page only inside that JSON, and the scripts only ever set it as text. The
page's policy lets no other script run and allows no request, so it cannot reach the network.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from tf_cluster_pass.protos.report_pb2 import Report
from tf_cluster_pass.reporting.page.data import page_data

_SCRIPTS = ("elements.js", "graph.js", "memory.js", "page.js")


def render_page(report: Report) -> str:
    script = "\n".join(map(_asset, _SCRIPTS))
    data = json.dumps(page_data(report), separators=(",", ":"))
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # so that no name can end the element
    )


def render_frame(report: Report) -> str:
    """The page in a frame of its own, where it cannot disturb a notebook's style or scripts."""
    return (
        '<iframe title="tf-cluster-pass report" sandbox="allow-scripts" '
        f'style="width:100%;height:780px;border:0" srcdoc="{html.escape(render_page(report))}">'
        "</iframe>"
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
