"""Builds candidates and times them as whole steps, on random weights."""

import logging
import os
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory

from mpkc import api
from mpkc.ir.graph import Graph
from mpkc.measure.steps import time_decoder, time_function
from mpkc.measure.workload import Workload
from mpkc.pipeline.compiled import Compiled
from mpkc.pipeline.compiler import compile_graph
from mpkc.pipeline.output import write_artifact
from mpkc.targets.plan import Plan
from mpkc.targets.target import Target
from runtime_loader.artifact.manifest import Manifest, ModelInfo
from runtime_loader.errors import MpkcError
from runtime_loader.weights.sources import RANDOM

logger = logging.getLogger("mpkc")

_MOST_AT_ONCE = 8


class Trials:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        model: ModelInfo | None,
        workload: Workload,
        device: str,
        devices: Sequence[int] | None,
    ) -> None:
        # The other entry points have no part in the step that is timed.
        self._graph, self._target = graph, target.model_copy(update={"max_batch": 1, "prefill_rows": 0})
        self._model, self._workload, self._device, self._devices = model, workload, device, devices
        self.at_once = min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))
        self.device_name = ""

    def build(self, plan: Plan) -> Compiled:
        return compile_graph(self._graph, self._target.model_copy(update={"plan": plan}))

    def build_all(self, plans: Sequence[Plan]) -> list[Compiled | None]:
        """A plan that does not fit the GPU gives None. NVRTC runs in other processes, so threads are enough."""

        def attempt(plan: Plan) -> Compiled | None:
            try:
                return self.build(plan)
            except MpkcError as error:
                logger.debug("Cannot build %s: %s", plan, error)
                return None

        # Unlike an executor, this pool does not keep Ctrl-C or the exit waiting for the builds under way.
        with ThreadPool(self.at_once) as pool:
            return pool.map(attempt, plans)

    def seconds(self, compiled: Compiled) -> float:
        level, workload = logger.level, self._workload
        logger.setLevel(logging.WARNING)  # Every load would say the same.
        try:
            with TemporaryDirectory(prefix="mpkc-tune-") as folder:
                manifest = Manifest(key="", files={}, kernel=compiled.kernel, model=self._model, source=None)
                write_artifact(out := Path(folder, "out"), manifest, compiled.files)
                if self._model:
                    with api.load(out, self._device, RANDOM, self._devices) as engine:
                        self.device_name = engine.backend.name
                        return time_decoder(engine, workload)
                gpu = self._devices[0] if self._devices else None
                with api.load_function(out, device=self._device, weights=RANDOM, gpu=gpu) as function:
                    self.device_name = function.launcher.name
                    return time_function(function, workload.context, workload.new_tokens)
        finally:
            logger.setLevel(level)
