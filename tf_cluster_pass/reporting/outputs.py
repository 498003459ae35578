"""The files that a Report can be written to: --report, --html, --dot and --tensorboard."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tf_cluster_pass import progress
from tf_cluster_pass.errors import BadInputError
from tf_cluster_pass.formats.atomic import write_file
from tf_cluster_pass.formats.disk import AnyPath, as_path
from tf_cluster_pass.formats.report import write_report
from tf_cluster_pass.formats.write import check_apart
from tf_cluster_pass.protos.report_pb2 import Report
from tf_cluster_pass.reporting.dot import render_dot
from tf_cluster_pass.reporting.page.render import render_page
from tf_cluster_pass.reporting.tensorboard import EVENT_FILE, render_events

_PICTURES: dict[str, Callable[[Report], bytes]] = {
    "html": lambda report: render_page(report).encode(),
    "dot": lambda report: render_dot(report).encode(),
    "tensorboard": render_events,
}
KEYWORDS = ("report", *_PICTURES)


@dataclass(frozen=True)
class Outputs:
    files: dict[str, Path]  # by keyword

    @classmethod
    def at(cls, paths: dict[str, AnyPath | None]) -> Outputs:
        files = {
            keyword: as_path(path, f"the {keyword} output")
            for keyword, path in paths.items()
            if path is not None
        }
        if "tensorboard" in files:
            files["tensorboard"] /= EVENT_FILE
        return cls(files)

    @property
    def need_details(self) -> bool:
        return not self.files.keys().isdisjoint(_PICTURES)

    def check(self, inputs: Sequence[AnyPath], out: AnyPath | None) -> None:
        """Refuses a file that would replace an input, the rewritten model or another output."""
        taken = {}
        if out is not None:
            folder = as_path(out, "the output")
            parts = ("", "saved_model.pb", "saved_model.pbtxt", "fingerprint.pb")
            taken = {os.path.realpath(folder / part): "the rewritten model" for part in parts}
        for keyword, path in self.files.items():
            for source in inputs:
                check_apart(source, path)
            if os.path.isdir(path):
                raise BadInputError(
                    f'The {keyword} output "{path}" is a folder.', hint="name a file in it."
                )
            real = os.path.realpath(path)
            if real in taken:
                raise BadInputError(
                    f'The {keyword} output "{path}" would replace {taken[real]}.',
                    hint="give each output a path of its own.",
                )
            taken[real] = f"the {keyword} output"

    def write(self, report: Report, *, keep_details: bool) -> None:
        """Without `keep_details`, drops from `report` the details that only the pictures needed."""
        for keyword, render in _PICTURES.items():
            if keyword in self.files:
                with progress.stage(f"Drawing {self.files[keyword]}"):
                    write_file(self.files[keyword], render(report))
        if self.need_details and not keep_details:
            for graph in report.graphs:
                del graph.nodes[:], graph.edges[:]
        if "report" in self.files:
            with progress.stage("Writing the report"):
                write_report(report, self.files["report"])
