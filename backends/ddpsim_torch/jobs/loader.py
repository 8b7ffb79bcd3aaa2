"""Everything that can stand for a job, turned into one."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from ddpsim.data import checks
from ddpsim.data.workload import Workload
from ddpsim.errors import InputError
from ddpsim_torch.base.job import Job
from ddpsim_torch.jobs.bundled import bundled_job
from ddpsim_torch.jobs.catalog import BUNDLED_JOBS
from ddpsim_torch.jobs.replay import replay_job
from ddpsim_torch.launch.faults import Failure, users_line

_FORMS = "give file.py:function, module:function, a workload file, or one of " + ", ".join(BUNDLED_JOBS)


def load_job(job: object, *, on_meta: bool = False) -> Job:
    """Builds a job on this rank, whose process group and CUDA device must already be set.

    It takes `file.py:function`, `module:function`, a bundled name, a Workload or its file, which is replayed,
    a Job, a `(model, step)` pair, or a function that returns one of the last two. With `on_meta`, the weights of a
    bundled or replayed model take no memory.
    """
    if isinstance(job, str | os.PathLike):
        return _load_named(os.fspath(job), on_meta)
    if isinstance(job, Workload):
        return replay_job(job, on_meta=on_meta)
    if callable(job) and not hasattr(job, "forward"):
        return _built_by(job, job_name(job))
    return _as_job(job, "job is")


def job_name(job: object) -> str:
    """A short name for whatever `load_job` takes, without loading it."""
    if isinstance(job, str | os.PathLike):
        return os.path.basename(os.fspath(job))
    if isinstance(job, Workload):
        return job.name
    if isinstance(job, Job):
        return type(job.model).__name__
    if isinstance(job, tuple | list) and job:
        return type(job[0]).__name__
    return getattr(job, "__name__", type(job).__name__)


def _load_named(name: str, on_meta: bool) -> Job:
    if name in BUNDLED_JOBS:
        return bundled_job(name, on_meta=on_meta)
    if os.path.isfile(name) and not name.endswith(".py"):
        return replay_job(Workload.load(name), on_meta=on_meta)
    where, colon, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise InputError(f"{name}: names no function; write {name}:function")
    if not (colon and where and attribute.isidentifier()):
        raise InputError(f"{name!r} is neither a file nor a job; {checks.way_out(name, BUNDLED_JOBS, _FORMS)}")
    module = _import_file(where) if where.endswith(".py") else _import_module(where)
    if not callable(getattr(module, attribute, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        way_out = f"choose from {', '.join(own)}" if own else "define one that returns (model, step)"
        raise InputError(f"{where}: has no function {attribute!r}; {way_out}")
    return _built_by(getattr(module, attribute), name)


def _import_file(where: str) -> ModuleType:
    """As `python file.py` would, with its neighbours importable, but without running its main block."""
    path = Path(where).resolve()
    if not path.is_file():
        raise InputError(f"{where}: there is no such file; check the path")
    _put_on_path(path.parent)
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"  # a job called random.py must not replace that module
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _users_code(where, "import"):
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return module


def _import_module(where: str) -> ModuleType:
    _put_on_path(Path.cwd())  # as `python -m` does; a console script does not
    with _users_code(where, "import"):
        return importlib.import_module(where)


def _put_on_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _built_by(function: object, name: str) -> Job:
    assert callable(function)
    with _users_code(name, "build"):
        built = function()
    try:
        return _as_job(built, "it returned")
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _as_job(value: object, subject: str) -> Job:
    if isinstance(value, Job):
        return value
    if isinstance(value, tuple | list) and len(value) == 2:
        return Job(*value)
    found = f"{len(value)} values" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
    raise InputError(f"{subject} {found}; give (model, step) or ddpsim.Job(model, step, optimizer=...)")


@contextmanager
def _users_code(name: str, action: str) -> Iterator[None]:
    """Turns any failure into one message that points at the user's own line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if Failure.of(error).kind == "lost contact":
            raise  # this rank only waited, as for a download on another; the launcher finds the one at fault
        what = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            way_out = "move argument parsing and training under `if __name__ == '__main__':`"
        elif place := users_line(error):
            way_out = f"correct {place}"
        elif action == "import":
            way_out = "check the name, or give the file as file.py:function"
        else:
            way_out = "a job is a function that takes no arguments"
        raise InputError(f"{name}: failed to {action} ({what}); {way_out}") from None
