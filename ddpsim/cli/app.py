"""The `ddpsim` command and its exit statuses."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import ddpsim
from ddpsim.cli import offline, on_ranks, scripts, tuning
from ddpsim.cli.output import complain, warnings_to_stderr
from ddpsim.errors import InputError, RunError

EXIT_FAILED = 1
EXIT_REFUSED = 2

app = typer.Typer(
    help="Plan PyTorch's data-parallel step by simulation, then prove the plan on real ranks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _list_under(panel: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(rich_help_panel=panel)(command)


_list_under(
    "On real ranks",
    tuning.demo,
    tuning.tune,
    scripts.run,
    on_ranks.profile,
    on_ranks.calibrate,
    on_ranks.validate,
    on_ranks.selftest,
)
_list_under(
    "From files and presets",
    offline.advise,
    offline.plan,
    offline.simulate,
    offline.sweep,
    offline.report,
    offline.inspect,
    offline.presets,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ddpsim {ddpsim.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    del sys.argv[1:]  # they are parsed, and a job that calls parse_args() must not see them


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on stderr, for names outside the encoding
    try:
        with warnings_to_stderr():
            app(prog_name="ddpsim")
    except (InputError, RunError) as error:
        complain("error", str(error))
        sys.exit(EXIT_REFUSED if isinstance(error, InputError) else EXIT_FAILED)
