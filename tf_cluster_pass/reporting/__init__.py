"""Log lines, tables and pictures, all drawn from the Report."""

from typing import Any

from tf_cluster_pass.protos.report_pb2 import Report


def _notebook_html(report: Report) -> str:
    from tf_cluster_pass.reporting.page.render import render_frame  # only a notebook asks for it

    return render_frame(report)


def _notebook_text(report: Report, printer: Any, _is_cycle: bool) -> None:
    from tf_cluster_pass.reporting.summary import summary

    printer.text(summary(report))


# A generated message cannot be subclassed, so the methods that notebooks look for are added to it.
Report._repr_html_ = _notebook_html  # type: ignore[attr-defined]
Report._repr_pretty_ = _notebook_text  # type: ignore[attr-defined]
