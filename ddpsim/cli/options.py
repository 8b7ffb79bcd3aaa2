"""The arguments and flags that commands share."""

import ast
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import Argument, Option

from ddpsim.data import settings
from ddpsim.data.recipe import OPTIMIZERS, PRECISIONS
from ddpsim.errors import InputError
from ddpsim.strategies import STRATEGIES
from ddpsim.strategies.ddp import DdpSettings, checked_ddp_kwargs

Number = TypeVar("Number", int, float)
DeviceName = Literal["auto", "cpu", "cuda"]


def _flag(name: str, panel: str | None, text: str, metavar: str | None = None) -> Any:
    return Option(name, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


WorkloadName = Annotated[
    str,
    Argument(metavar="WORKLOAD", help="A workload file, a trace, a preset, or a MODEL: a Hugging Face config or name."),
]
ClusterNames = Annotated[
    list[str] | None,
    Argument(metavar="CLUSTER...", help="A cluster file, benchmark logs or a preset. A DDP trace needs none."),
]
JobName = Annotated[
    str, Argument(metavar="JOB", help="file.py:function, module:function, a bundled model or a workload to replay.")
]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="The file to write.")]
Json = Annotated[bool, _flag("--json", None, "Print one JSON object and nothing else.")]
Verbose = Annotated[bool, _flag("--verbose", None, "Also print the details and the routine notes.")]
Memory = Annotated[
    str | None, _flag("--memory", None, "Of one rank's device. By default the workload's GPU's.", "80GiB")
]
WorldSize = Annotated[int | None, _flag("--world-size", None, "The number of ranks to predict for.", "N")]
Strategy = Annotated[
    str | None,
    _flag("--strategy", None, "; ".join(f"{name} for {each.title}" for name, each in STRATEGIES.items()) + ".", "NAME"),
]

MeasuredWorldSize = Annotated[
    int | None, _flag("--measured-world-size", "Reading files", "The ranks that an ambiguous file measured.", "N")
]
Backend = Annotated[
    Literal["nccl", "gloo"] | None, _flag("--backend", "Reading files", "What a CSV measured; else NCCL.")
]
SizesFrom = Annotated[
    str | None, _flag("--sizes-from", "Reading files", "A job or workload with the sizes that a trace lacks.", "JOB")
]

Gpu = Annotated[
    str | None, _flag("--gpu", "For a MODEL", "Such as H100, or a file that describes one. Else the cluster's.", "NAME")
]
Batch = Annotated[int | None, _flag("--batch", "For a MODEL", "Sequences on each rank; 1 by default.", "N")]
Seq = Annotated[int | None, _flag("--seq", "For a MODEL", "Tokens in a sequence; up to 2048 by default.", "N")]
Precision = Annotated[
    str | None, _flag("--precision", "For a MODEL", f"{', '.join(PRECISIONS)}. bf16, the default, is autocast.", "NAME")
]
LoraRank = Annotated[int | None, _flag("--lora-rank", "For a MODEL", "Train LoRA adapters of this rank.", "R")]
Checkpointing = Annotated[bool, _flag("--checkpointing", "For a MODEL", "Recompute activations in backward.")]
CheckpointShare = Annotated[
    float | None, _flag("--checkpoint-share", "For a MODEL", "Checkpoint this share of the layers, or 0.", "SHARE")
]
CheckpointOps = Annotated[
    bool, _flag("--checkpoint-ops", "For a MODEL", "Keep attention and every second matmul, and recompute the rest.")
]
Compile = Annotated[bool, _flag("--compile", "For a MODEL", "Each layer and the loss run under torch.compile.")]
FusedNorm = Annotated[bool, _flag("--fused-norm", "For a MODEL", "Each norm is one kernel.")]
ChunkedLoss = Annotated[bool, _flag("--chunked-loss", "For a MODEL", "The logits are never held whole.")]
LoraTargets = Annotated[
    str | None, _flag("--lora-targets", "For a MODEL", "The modules to adapt, such as q_proj,v_proj.", "NAMES")
]
Optimizer = Annotated[str | None, _flag("--optimizer", "For a MODEL", f"{' or '.join(OPTIMIZERS)}.", "NAME")]
GlobalBatch = Annotated[
    int | None, _flag("--global-batch", "For a MODEL", "Sequences in a step on all ranks. Searches the recipe.", "N")
]
Tokens = Annotated[float | None, _flag("--tokens", "For a MODEL", "Of the whole training, such as 1e12.", "N")]
MaxGradNorm = Annotated[
    str | None, _flag("--max-grad-norm", "For a MODEL", "The norm to clip to, or none; 1 by default.", "NORM")
]

Ddp = Annotated[list[str] | None, _flag("--ddp", "Settings", "One of DDP's keywords. Repeat it for more.", "KEY=VALUE")]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        "--fsdp",
        help="A keyword of another strategy, such as param_dtype=bfloat16. Repeat it for more.",
        metavar="KEY=VALUE",
        rich_help_panel="Settings",
        show_default=False,
    ),
]
Deterministic = Annotated[bool, _flag("--deterministic", "Settings", "Reduce with the same bits for any buckets.")]
Bucketing = Annotated[
    settings.Bucketing | None, _flag("--bucketing", "Settings", "fine: one byte counter for all dtypes.")
]
TorchVersion = Annotated[str | None, _flag("--torch-version", "Settings", "The torch that will train.", "VERSION")]

Bandwidth = Annotated[float, _flag("--bandwidth", "What if", "Multiply the bandwidth.", "FACTOR")]
Latency = Annotated[float, _flag("--latency", "What if", "Multiply the latency.", "FACTOR")]
ComputeSpeed = Annotated[float, _flag("--compute-speed", "What if", "Multiply the speed of compute.", "FACTOR")]
AccumulationSteps = Annotated[int | None, _flag("--accumulation-steps", "What if", "Microbatches in a step.", "N")]
Compression = Annotated[settings.Compression | None, _flag("--compression", "What if", "Send 16-bit gradients.")]

Nproc = Annotated[int | None, _flag("--nproc", "Ranks", "Start local ranks. Leave out under torchrun or srun.", "N")]
Link = Annotated[str | None, _flag("--link", "Ranks", "Put local ranks behind links such as 1gbit.", "RATE")]
Device = Annotated[DeviceName, _flag("--device", "Ranks", "auto takes CUDA if there is a GPU for each rank.")]
Timeout = Annotated[float, Option("--timeout", metavar="SECONDS", help="For any wait.", rich_help_panel="Ranks")]
Rounds = Annotated[
    int | None, _flag("--rounds", None, "Rounds of timing. By default 6, and more while inconclusive.", "N")
]
MaxError = Annotated[
    float | None, _flag("--max-error", None, "Fail if a prediction is off by more than this, such as 0.05.", "SHARE")
]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The flags that set a strategy up."""

    ddp: Ddp = None
    others: Set = None
    deterministic: Deterministic = False
    bucketing: Bucketing = None
    compression: Compression = None

    def keywords(self, strategy: str | None = None) -> dict[str, Any]:
        """Only those that were given, so that none overrides a plan's or is foreign to the strategy."""
        choices: dict[str, Any] = {"strategy": strategy, "bucketing": self.bucketing, "compression": self.compression}
        modes = {name: value for name, value in (choices | {"deterministic": self.deterministic}).items() if value}
        return ddp_keywords(self.ddp) | other_keywords(self.others) | modes


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a data class of flags as one parameter. Typer sees each field as a parameter of its own."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for outer in own
        for each in (inspect.signature(groups[outer.name]).parameters.values() if outer.name in groups else [outer])
    ]

    @wraps(command)
    def flat_command(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in fields(group)})
        command(**flags)

    flat_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat_command.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat_command


def ddp_keywords(pairs: list[str] | None) -> dict[str, Any]:
    """`KEY=VALUE` pairs as keywords. Values are Python literals, or true and false in any case."""
    keywords = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if key in settings.PLACEMENT_KEYWORDS:
            raise InputError(f"--ddp {key} belongs to one process, and ddpsim sets it itself; leave it out")
        try:
            keywords[key] = ast.literal_eval(text.capitalize() if text.isalpha() else text if equals else "")
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise InputError(
                f"--ddp {pair} is not KEY=VALUE with a number, True, False or a list; "
                "write it like --ddp find_unused_parameters=True"
            ) from None
    return checked_ddp_kwargs(keywords)


def other_keywords(pairs: list[str] | None) -> dict[str, Any]:
    """`KEY=VALUE` pairs as keywords. A value is a whole number, true or false, or else a name such as bfloat16."""
    records = [strategy.settings_type for strategy in STRATEGIES.values()]
    plain = dict.fromkeys(
        each.name for record in records for each in fields(record) if each.name not in record.saved_types
    )
    known = [key for key in plain if key not in {each.name for each in fields(DdpSettings)}]
    keywords: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or key not in known:
            raise InputError(f"--set {pair} is not KEY=VALUE with one of {', '.join(known)}")
        word = {"true": True, "false": False}.get(text.lower(), text.strip("'\"").removeprefix("torch."))
        keywords[key] = int(text) if re.fullmatch("[0-9]{1,9}", text) else word
    return keywords


def size_bytes(flag: str, text: str | None) -> int | None:
    """Makers of GPUs write GB for GiB, so both mean 2**30 here."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*([MGT])i?B?\s*", text, re.IGNORECASE)):
        raise InputError(f"{flag} is {text!r}; give a number and a unit, such as 80GiB")
    return round(float(match[1]) * (1 << 10 * "BKMGT".index(match[2].upper())))


def numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> list[Number] | None:
    try:
        return None if text is None else [kind(item) for item in text.split(",")]
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{flag} is {text!r}; give {what} separated by commas, such as 1,2,8") from None


def slow_ranks(pairs: list[str] | None) -> dict[int, float]:
    try:
        return {int(rank): float(factor) for rank, factor in (pair.split("=") for pair in pairs or ())}
    except ValueError:
        raise InputError(f"--slow-rank is {' '.join(pairs or ())!r}; write RANK=FACTOR, such as 3=1.2") from None
