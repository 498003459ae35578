"""One way to lay a model out on the devices, ready to be loaded."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from absl import logging

from tf_cluster_pass import progress
from tf_cluster_pass.device_names import parse_device
from tf_cluster_pass.errors import DoesNotFitError
from tf_cluster_pass.formats.model import Model
from tf_cluster_pass.formats.write import staged
from tf_cluster_pass.protos.report_pb2 import Report
from tf_cluster_pass.rewriting import rehearsal
from tf_cluster_pass.rewriting.encapsulate import cluster_backends
from tf_cluster_pass.runtime.grappler.live_pause import paused
from tf_cluster_pass.runtime.loading.restore import load_in_place
from tf_cluster_pass.runtime.offloading.direct_call import shorten_calls
from tf_cluster_pass.runtime.offloading.engine_swap import Engines
from tf_cluster_pass.runtime.offloading.engines import process_model, swap_in_engines
from tf_cluster_pass.runtime.sample_runs.execute import copy_of
from tf_cluster_pass.settings import DeviceSetting, Settings

# Any graph that a user traces may come to hold an asset's path, so these stay until the end.
_folders_with_assets: list[ExitStack] = []


@dataclass(frozen=True, eq=False)
class Layout:
    model: Model
    settings: Settings
    make_report: Callable[[], Report]

    @classmethod
    def planned(cls, source: Model, settings: Settings) -> Layout:
        model = copy_of(source)
        report = process_model(model, settings).report
        for warning in report.warnings:
            logging.warning("%s", warning)
        return cls(model, settings, lambda: report)

    @classmethod
    def reclustered(cls, source: Model, settings: Settings) -> Layout:
        """New clusters and back ends, with each node where the rewritten `source` has it."""
        return cls.planned(*_fixed(source, settings))

    @classmethod
    def stored(cls, source: Model, settings: Settings) -> Layout:
        """A rewritten model as it is. It holds no Report, so one is worked out when asked for."""
        backends = set(cluster_backends(source.meta_graphs[0]).values())
        settings = replace(settings, backend=min(backends, default="none"))
        if len(backends) > 1:
            settings = replace(settings, backend="auto")

        def make_report() -> Report:
            try:
                return process_model(*_fixed(source, settings), apply=False).report
            except DoesNotFitError as error:
                assert error.report is not None
                return error.report

        return cls(source, settings, make_report)

    @cached_property
    def report(self) -> Report:
        return self.make_report()

    def load(self, options: Any) -> tuple[Any, Engines]:
        """The loaded model, and the engines, which must live as long as it does."""
        model = copy_of(self.model)
        engines = swap_in_engines(model.meta_graphs[0], self.settings)
        with progress.stage("Loading the model"), paused(), ExitStack() as links:
            folder = links.enter_context(staged(model))
            loaded = load_in_place(folder, model.meta_graphs[0], options)
            if self.settings.backend != "none":
                shorten_calls(loaded)
            if has_assets(model):
                keep_until_exit(links.pop_all())
        return loaded, engines


def has_assets(model: Model) -> bool:
    meta_graph = model.meta_graphs[0]
    return bool(meta_graph.asset_file_def) or "saved_model_assets" in meta_graph.collection_def


def keep_until_exit(folders: ExitStack) -> None:
    _folders_with_assets.append(folders)


def _fixed(source: Model, settings: Settings) -> tuple[Model, Settings]:
    """A copy that keeps its placement in any plan, and settings that list its devices."""
    model = copy_of(source)
    rehearsal.fix_devices(model.meta_graphs[0])
    names = map(parse_device, rehearsal.named_devices(model.meta_graphs[0]))
    whole = sorted({str(name) for name in names if name.type and name.index is not None})
    devices = tuple(DeviceSetting(name, source="the model's plan") for name in whole)
    return model, replace(settings, devices=devices)
