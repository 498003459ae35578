"""The pass together with its engines: what the API, the loader and the live hook call."""

from __future__ import annotations

from typing import Any

from tf_cluster_pass import pipeline
from tf_cluster_pass.formats.model import Model
from tf_cluster_pass.settings import Settings
from tf_cluster_pass.tf_internals import MetaGraphDef


def process_model(
    model: Model, settings: Settings, *, apply: bool = True, seek_largest_batch: bool = False
) -> pipeline.Outcome:
    label = str(model.path or "graph")
    return pipeline.run(
        model.meta_graphs, settings, label=label, apply=apply, seek_largest_batch=seek_largest_batch
    )


def swap_in_engines(meta_graph: MetaGraphDef, settings: Settings) -> Any:
    return None


def process_live(meta_graph: MetaGraphDef, settings: Settings, label: str) -> pipeline.Outcome:
    return pipeline.run([meta_graph], settings, label=label, is_live=True)
