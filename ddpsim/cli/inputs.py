"""WORKLOAD and CLUSTER on the command line, with the flags that say how to read them.

A file wins over a preset of the same name.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ddpsim.cli import options as opt
from ddpsim.costs.traced import traced_cluster
from ddpsim.data.buckets import bucket_names
from ddpsim.data.cluster import Cluster
from ddpsim.data.gpus import gpu_called
from ddpsim.data.plan import Plan
from ddpsim.data.settings import BASELINE, CAP_KEYWORDS
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError, warn
from ddpsim.formats.any_file import load_any
from ddpsim.formats.cluster_presets import CLUSTER_PRESETS
from ddpsim.formats.model_configs import CONFIG_NAME, is_model_config, looks_like_hub_name
from ddpsim.formats.workload_presets import WORKLOAD_PRESETS
from ddpsim.strategies.ddp import DdpSettings
from ddpsim.units import MIB


@dataclass(frozen=True, kw_only=True)
class Reader:
    """The flags that give what a file or a model's config leaves open."""

    measured_world_size: opt.MeasuredWorldSize = None
    backend: opt.Backend = None
    sizes_from: opt.SizesFrom = None
    gpu: opt.Gpu = None
    batch: opt.Batch = None
    seq: opt.Seq = None
    precision: opt.Precision = None
    lora_rank: opt.LoraRank = None
    checkpointing: opt.Checkpointing = False
    checkpoint_share: opt.CheckpointShare = None
    checkpoint_ops: opt.CheckpointOps = False
    compile: opt.Compile = False
    fused_norm: opt.FusedNorm = False
    chunked_loss: opt.ChunkedLoss = False
    lora_targets: opt.LoraTargets = None
    optimizer: opt.Optimizer = None
    max_grad_norm: opt.MaxGradNorm = None

    def names_model(self, name: str) -> bool:
        """A name on the hub without an owner looks like a misspelt preset, so it takes one of the model's flags."""
        if is_model_config(name) or looks_like_hub_name(name):
            return True
        flags = [f"--{key.replace('_', '-')}" for key in self._model_flags()]
        if flags and (os.path.exists(name) or name in WORKLOAD_PRESETS or name in CLUSTER_PRESETS):
            raise InputError(
                f"{flags[0]} is for a Hugging Face model, and {name} is not one; leave the flag out, or give a "
                f"{CONFIG_NAME} or a name such as openai-community/gpt2"
            )
        return bool(flags) and not name.endswith(".json")

    def estimate_model(self, name: str, **defaults: Any) -> Workload:
        from ddpsim_torch.measure.estimation.config_estimator import estimate_config

        return estimate_config(name, **(defaults | self.model_keywords()))

    def model_keywords(self) -> dict[str, Any]:
        """Those of `estimate_config` that were given."""
        keywords = self._model_flags()
        ways = [keywords.pop(key) for key in ("checkpointing", "checkpoint_share", "checkpoint_ops") if key in keywords]
        if len(ways) > 1:
            raise InputError("give only one of --checkpointing, --checkpoint-share and --checkpoint-ops")
        if ways:
            keywords["checkpointing"] = "ops" if self.checkpoint_ops else ways[0]
        if self.lora_targets is not None:
            keywords["lora_targets"] = self.lora_targets.replace(",", " ").split()
        if (norm := self.max_grad_norm) is not None:
            try:
                keywords["max_grad_norm"] = None if norm.lower() == "none" else float(norm)
            except ValueError:
                raise InputError(f"--max-grad-norm is {norm!r}; give a number, or none not to clip") from None
        return keywords

    def _model_flags(self) -> dict[str, Any]:
        names = [each.name for each in fields(Reader)]
        given = {name: getattr(self, name) for name in names[names.index("gpu") :]}
        return {key: value for key, value in given.items() if value is not None and value is not False}

    def read_any(self, name: str) -> Workload | Cluster | Plan:
        if self.names_model(name):
            return self.estimate_model(name)
        if not os.path.exists(name) and name in WORKLOAD_PRESETS:
            return Workload.preset(name)
        if not os.path.exists(name) and name in CLUSTER_PRESETS:
            return Cluster.preset(name)
        return load_any(
            name, sizes_from=self.sizes_from, measured_world_size=self.measured_world_size, backend=self.backend
        )

    def read_workload(self, name: str) -> Workload:
        if os.path.exists(name):
            return Workload.load(name, sizes_from=self.sizes_from)
        _require_preset(name, "workload", WORKLOAD_PRESETS, CLUSTER_PRESETS)
        return Workload.preset(name)

    def read_cluster(self, names: list[str]) -> Cluster:
        if len(names) > 1 and (stray := [name for name in names if not os.path.exists(name)]):
            raise InputError(
                f"{stray[-1]}: no such file. Several CLUSTER arguments must all be files; a preset stands alone, "
                "and a switch such as --json takes no value"
            )
        if os.path.exists(names[0]):
            return Cluster.load(*names, measured_world_size=self.measured_world_size, backend=self.backend)
        _require_preset(names[0], "cluster", CLUSTER_PRESETS, WORKLOAD_PRESETS)
        return Cluster.preset(names[0])


@dataclass(frozen=True, kw_only=True)
class Inputs(Reader):
    """What every command that predicts a step starts from."""

    workload: opt.WorkloadName
    cluster: opt.ClusterNames = None
    world_size: opt.WorldSize = None

    @property
    def paths(self) -> list[str | Path | None]:
        return [
            self.workload,
            os.path.join(self.workload, CONFIG_NAME),
            self.gpu,
            *(self.cluster or ()),
            self.sizes_from,
        ]

    def read(self, setup: opt.Setup | None = None) -> tuple[Workload, Cluster]:
        """A model is priced with the 16-bit weights that `setup` gives it, unless its precision is given."""
        if not self.names_model(self.workload):
            workload = self.read_workload(self.workload)
            return workload, self._resized(
                self.read_cluster(self.cluster) if self.cluster else traced_cluster(workload)
            )
        cluster = self.cluster_for_model()  # first, since an estimate takes seconds
        defaults = {"gpu": cluster.device} if gpu_called(cluster.device) else {}
        if setup is not None and setup.keywords().get("param_dtype") == "bfloat16":
            defaults["precision"] = "bf16-master"
        return self.estimate_model(self.workload, **defaults), cluster

    def cluster_for_model(self) -> Cluster:
        if not self.cluster:
            raise InputError(f"{self.workload} is a model; name a cluster after it, such as a100-infiniband")
        return self._resized(self.read_cluster(self.cluster))

    def _resized(self, cluster: Cluster) -> Cluster:
        return cluster if self.world_size is None else cluster.resized(self.world_size)


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    bandwidth: opt.Bandwidth = 1.0
    latency: opt.Latency = 1.0
    compute_speed: opt.ComputeSpeed = 1.0
    accumulation_steps: opt.AccumulationSteps = None

    def applied(self, workload: Workload, cluster: Cluster) -> tuple[Workload, Cluster]:
        return (
            workload.scaled(compute_speed=self.compute_speed, accumulation_steps=self.accumulation_steps),
            cluster.scaled(bandwidth=self.bandwidth, latency=self.latency),
        )


@dataclass(frozen=True, kw_only=True)
class Goal:
    """The training that a model's recipe is searched for."""

    global_batch: opt.GlobalBatch = None
    tokens: opt.Tokens = None

    def refuse(self, reason: str) -> None:
        for name, value in vars(self).items():
            if value is not None:
                raise InputError(f"--{name.replace('_', '-')} {reason}; leave the flag out")


def with_traced_buckets(workload: Workload, keywords: dict[str, Any]) -> dict[str, Any]:
    """Adds caps that build the buckets of a traced run, so that a plan is compared with what really ran."""
    traced_bytes = list(workload.traced.bucket_sizes_bytes) if workload.traced else []
    if not traced_bytes or keywords.keys() & CAP_KEYWORDS or keywords.get("strategy", BASELINE) != BASELINE:
        return keywords
    settings = DdpSettings().for_workload(workload)
    size_of = {gradient.name: gradient.size_bytes for gradient in workload.gradients}
    caps_mb = [size_bytes / MIB for size_bytes in traced_bytes]
    # Under find_unused_parameters, DDP fills its buckets in the reverse of the order in which it launches them.
    for caps in ({}, {"bucket_cap_mb_list": caps_mb}, {"bucket_cap_mb_list": caps_mb[::-1]}):
        names = bucket_names(workload.gradients, settings.with_caps(**caps))
        if [sum(map(size_of.__getitem__, each)) for each in names] == traced_bytes:
            return keywords | caps
    warn("No bucket caps build the traced buckets, so the plan is compared with DDP's default, which did not run.")
    return keywords


def _require_preset(name: str, kind: str, presets: Collection[str], others: Collection[str]) -> None:
    if name in others:
        raise InputError(f"{name}: is not a {kind} preset; the workload comes first, then the cluster")
    if name not in presets:
        raise InputError(f"{name}: no such file or {kind} preset; check the path, or choose from {', '.join(presets)}")
