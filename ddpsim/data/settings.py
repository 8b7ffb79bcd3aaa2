"""What the settings of all strategies have in common. Each strategy's own record stands in its file.

Users give keywords. `strategies.parse_settings` checks them once and returns the strategy's record, and the rest of
ddpsim reads its fields. `Settings.overridden` is the one place where two sets of keywords are merged.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, TypeVar, get_args

from ddpsim.data.checks import MAX_BYTES, check_choice, check_count, check_number, way_out
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim.units import MIB

BASELINE = "ddp"
"""The strategy that a script has to begin with, and that every other is held against."""
Bucketing = Literal["coarse", "fine"]
Compression = Literal["fp16", "bf16"]
FloatType = Literal["float32", "bfloat16", "float16"]
COMPRESSED_DTYPES: dict[Compression, FloatType] = {"fp16": "float16", "bf16": "bfloat16"}

DEFAULT_CAPS_BYTES = (1 * MIB, 25 * MIB)
CAP_KEYWORDS = ("bucket_cap_mb", "bucket_cap_mb_list")
PLACEMENT_KEYWORDS = ("device_ids", "output_device", "process_group", "device_mesh")
"""They belong to one process, so no plan remembers them."""
MODE_KEYWORDS = ("deterministic", "bucketing", "compression", "microbatches")
"""What ddpsim adds to stock DDP's keywords."""
WHERE_THE_PLAN_IS = '# plan = ddpsim.Plan.load("plan.json")'

_Same = TypeVar("_Same", bound="Settings")
_Bucketed = TypeVar("_Bucketed", bound="BucketSettings")


class Settings:
    """A strategy's keywords. Each subclass is a frozen data class that checks them. None is for not given."""

    strategy: ClassVar[str]
    """The name that users give as `strategy=`."""
    shown: ClassVar[tuple[str, ...]] = ("deterministic",)
    """The keywords that a printed plan lists as its mode."""
    saved_types: ClassVar[Mapping[str, Any]] = {}
    """The types of the fields that hold more than plain values, for reading them from a file."""
    deterministic: bool = False
    """A field of each subclass that has the mode."""
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        check_choice("deterministic", self.deterministic, (False, True))

    @classmethod
    def parse(cls: type[_Same], keywords: Mapping[str, Any]) -> _Same:
        """A keyword that is None counts as not given, and those that place one process are dropped."""
        known = [field.name for field in fields(cls)]
        for key, value in keywords.items():
            if key not in known and key not in PLACEMENT_KEYWORDS:
                cls._refuse(key, value, known)
        return cls(**{key: value for key, value in keywords.items() if key in known and value is not None})

    @classmethod
    def _refuse(cls, key: str, value: Any, known: list[str]) -> None:
        # A function that serves every strategy passes on the defaults of DDP's modes.
        if key not in MODE_KEYWORDS or value not in (None, False, "coarse"):
            raise InputError(f"{key!r} is not a keyword of the {cls.strategy!r} strategy; {way_out(key, known)}")

    @classmethod
    def taken(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """This strategy's share of keywords that were given for all. Caps are those of a DDP script, so not its own."""
        return without_caps({field.name: keywords[field.name] for field in fields(cls) if field.name in keywords})

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that `parse` turns into these settings."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def saved(self) -> dict[str, Any]:
        """What a plan's file holds of them."""
        return {"strategy": self.strategy, **self.keywords}

    def overridden(self: _Same, keywords: Mapping[str, Any], **more: Any) -> _Same:
        """These settings under a caller's keywords, where None keeps what is there. Any new cap replaces all caps."""
        given = {**keywords, **more}
        self.parse({key: None for key, value in given.items() if value is None})
        given = {key: value for key, value in given.items() if value is not None}
        kept = without_caps(self.keywords) if given.keys() & CAP_KEYWORDS else self.keywords
        return self.parse(kept | given)

    def with_defaults(self: _Same, keywords: Mapping[str, Any]) -> _Same:
        """These settings over other keywords, such as a job's own."""
        return self.parse(keywords).overridden(self.keywords)

    def for_workload(self: _Same, workload: Workload) -> _Same:
        """These settings with what the workload itself asks for, as far as the strategy has such keywords."""
        asked = {"broadcast_buffers": workload.ddp_kwargs.get("broadcast_buffers"), "param_dtype": workload.param_dtype}
        if workload.param_dtype and "compression" not in self.keywords:
            asked["reduce_dtype"] = "float32"
        asked = self.taken({key: value for key, value in asked.items() if value is not None})
        return self.with_defaults(asked) if asked else self

    def as_by_default(self: _Same) -> _Same:
        """These settings with PyTorch's defaults for all that `ddpsim run` can change in a job that has them."""
        return self

    def check_runs(self, workload: Workload) -> None:
        """Refuses a workload whose passes were timed with other weights than these settings give it."""
        if workload.param_dtype and workload.param_dtype != self.for_workload(workload).keywords.get("param_dtype"):
            raise InputError(
                f"the workload {workload.name!r} computes with {workload.param_dtype} weights over master copies, "
                f"which needs param_dtype={workload.param_dtype!r} and a strategy that takes it; or estimate it with "
                'precision="bf16"'
            )

    def stock_ddp_kwargs(self, workload: Workload) -> dict[str, Any] | None:
        """The keywords with which stock DistributedDataParallel builds the same buckets, if there are any."""
        return None

    def code(self, workload: Workload, buckets: Sequence[Sequence[str]], world_size: int) -> str:
        """What a plan prints, given its buckets' parameter names. It runs as pasted, in a script that has a `model`."""
        return f"model, optimizer = ddpsim.prepare(model, optimizer, plan)  {WHERE_THE_PLAN_IS}"

    def check_switches(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None:
                check_choice(name, value, (False, True))
                object.__setattr__(self, name, bool(value))

    def check_dtypes(self, *names: str) -> None:
        for name in names:
            check_choice(name, getattr(self, name), (None, *get_args(FloatType)))


@dataclass(frozen=True, kw_only=True)
class BucketSettings(Settings):
    """What the strategies that fill buckets by size have in common."""

    bucket_cap_mb: float | None = None
    bucket_cap_mb_list: tuple[float, ...] | None = None
    deterministic: bool = False
    compression: Compression | None = None
    microbatches: int | None = None
    """The `total` of `ddpsim.microbatches`, if the step is such a loop. It only tells the simulator."""

    def __post_init__(self) -> None:
        if self.bucket_cap_mb is not None:
            object.__setattr__(self, "bucket_cap_mb", _checked_cap("bucket_cap_mb", self.bucket_cap_mb))
        if (caps_mb := self.bucket_cap_mb_list) is not None:
            if not isinstance(caps_mb, list | tuple):
                raise InputError(f"bucket_cap_mb_list is {caps_mb!r}; give a list of sizes in MiB, such as [1, 25]")
            checked = tuple(_checked_cap("a cap in bucket_cap_mb_list", cap_mb) for cap_mb in caps_mb)
            object.__setattr__(self, "bucket_cap_mb_list", checked)
        super().__post_init__()
        check_choice("compression", self.compression, (None, *get_args(Compression)))
        if self.microbatches is not None:
            check_count("microbatches", self.microbatches, low=1, high=2**31)
            if not self.deterministic:
                raise InputError(
                    "microbatches= prices the loop of ddpsim.microbatches, which is deterministic; add "
                    "deterministic=True, or use workload.scaled(accumulation_steps=) for plain accumulation"
                )
        if self.deterministic and self.compression:
            raise InputError("deterministic mode sums uncompressed gradients; drop compression or deterministic")

    @property
    def caps_bytes(self) -> tuple[int, ...]:
        """The caps in the order in which they are used. The last one repeats."""
        return caps_bytes_of(self.cap_kwargs)

    @property
    def cap_kwargs(self) -> dict[str, Any]:
        """The keywords that set the buckets, as plain values."""
        return with_lists({key: value for key, value in self.keywords.items() if key in CAP_KEYWORDS})

    @property
    def run_keywords(self) -> dict[str, Any]:
        """For printed code: as plain values, and without what only tells the simulator."""
        return with_lists({key: value for key, value in self.keywords.items() if key != "microbatches"})

    def with_caps(self: _Bucketed, **cap_kwargs: Any) -> _Bucketed:
        """These settings with other bucket sizes; with none, the default ones."""
        return self.parse(without_caps(self.keywords) | cap_kwargs)

    @property
    def reduced_in(self) -> FloatType | None:
        """The dtype in which gradients travel, unless that is their own."""
        return self.compression and COMPRESSED_DTYPES[self.compression]

    @property
    def fills_in_reverse(self) -> bool:
        """The buckets fill in registration order and launch in reverse, instead of filling as gradients get ready."""
        return False

    @property
    def counts_dtypes_together(self) -> bool:
        return False

    def forced_caps(self, torch_version: str | None) -> tuple[int, ...]:
        """The caps that come before a single one, whatever it is."""
        return ()

    def describe_caps(self) -> str:
        """Empty for the default."""
        if self.bucket_cap_mb_list:
            return f"list of {len(self.bucket_cap_mb_list)} caps"
        return "" if self.bucket_cap_mb is None else f"{self.bucket_cap_mb:g} MiB cap"


def compression_for(reduce_dtype: object) -> Compression | None:
    return next((name for name, dtype in COMPRESSED_DTYPES.items() if dtype == reduce_dtype), None)


def caps_bytes_of(cap_kwargs: Mapping[str, Any]) -> tuple[int, ...]:
    if caps_mb := cap_kwargs.get("bucket_cap_mb_list"):
        return tuple([int(cap_mb * MIB) for cap_mb in caps_mb])
    return (int(cap_kwargs["bucket_cap_mb"] * MIB),) if "bucket_cap_mb" in cap_kwargs else DEFAULT_CAPS_BYTES


def without_caps(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in CAP_KEYWORDS}


def spelled_keywords(keywords: Mapping[str, Any]) -> str:
    """As they follow a first argument in a call."""
    return "".join(f", {key}={value!r}" for key, value in keywords.items())


def with_lists(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in keywords.items()}


def _checked_cap(what: str, cap_mb: Any) -> float:
    check_number(what, cap_mb, high=MAX_BYTES / 2**4, unit=" of MiB")
    return cap_mb if type(cap_mb) is int else float(cap_mb)


def torch_release(torch_version: str) -> tuple[int, int]:
    """The major and minor number of a version such as `2.13.0+cpu`."""
    match = re.match(r"(\d{1,4})\.(\d{1,4})", torch_version) if isinstance(torch_version, str) else None
    if not match:
        raise InputError(f"torch_version is {torch_version!r}; give a string such as '2.13'")
    return int(match[1]), int(match[2])
