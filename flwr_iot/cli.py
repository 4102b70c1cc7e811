"""The command line. Each command imports what it needs only when it runs, so that `--help` is instant."""

import atexit
import gc
import inspect
import logging
import signal
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import click
import typer

from .errors import LOG, DataError, RunFailedError, SettingsError
from .settings.config import FEDERATION, PATHS, READING, RUNNING, SPLITTING, Config, described, flag, group_of, kind_of
from .store.settings_file import read_settings

BAD_INPUT, FAILED, INTERRUPTED = 2, 1, 130

_EXAMPLES = """Examples:

flwr-iot run --data sensors.csv --target fault --client-column device

python run_sim.py --strategy best-local --clients 35 --hetero"""
_FIELDS: dict[str, Any] = {name: each for name, each in Config.model_fields.items() if group_of(name)}
_ABOUT_THE_TABLE = {name for name in _FIELDS if group_of(name) in (READING, SPLITTING, FEDERATION)} - {
    "rounds",
    "fraction",
    "exchange",
    "compare",
} | {"unsupervised", "bin_size", "quantiles", "seed", "out"}
_COMMON = {
    "data", "task", "target", "exclude", "client_column", "client_per_file", "split", "test_data", "clients", "rounds",
    "strategy", "unsupervised", "epsilon", "out",
}  # fmt: skip

_APP_SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "context_settings": {"help_option_names": ["-h", "--help"]},
}
app = typer.Typer(help="Simulate federated learning on IoT tables.", no_args_is_help=True, **_APP_SETTINGS)


def _option(name: str) -> inspect.Parameter:
    """Make a flag of a setting. It is None unless given, so that it overrides `--config` only then."""
    field, kind = _FIELDS[name], kind_of(name)
    meaning, default = described(name)
    option = typer.Option(
        None,
        f"{flag(name)}/{flag('no_' + name)}" if kind is bool and field.default is None else flag(name),
        help=meaning,
        show_default=default or False,
        rich_help_panel=group_of(name),
        metavar={int: "N", float: "X", bool: ""}.get(kind, "PATH" if name in (*PATHS, "out", "start_from") else "TEXT"),
        hidden=name not in _COMMON,
    )
    annotation = (kind if kind in (int, float, bool) else list[str] if name == "set" else str) | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


def _show_every_flag(context: click.Context, wanted: bool) -> None:
    if wanted:
        for parameter in context.command.params:
            parameter.hidden = False  # type: ignore[attr-defined]
        click.echo(context.get_help())
        context.exit()


def _with_settings(names: typing.Iterable[str]) -> Callable[[Any], Any]:
    def add(command: Any) -> Any:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        options = [_option(name) for name in _FIELDS if name in set(names)]
        command.__signature__ = inspect.Signature(options + [each.replace(kind=each.KEYWORD_ONLY) for each in own])
        command.__annotations__ |= {option.name: option.annotation for option in options}
        return command

    return add


def _given(flags: dict[str, Any], config_file: Path | None, hetero: bool) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value is not None and value != []}
    if hetero and given.setdefault("partition", "hetero") != "hetero":
        raise SettingsError(f"--hetero is --partition hetero, so it cannot go with --partition {given['partition']}.")
    return read_settings(config_file, given) if config_file else given


Hetero = Annotated[bool, typer.Option("--hetero", help="The same as --partition hetero.", rich_help_panel=FEDERATION)]
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", help="Read settings from this TOML file. Flags override it.", rich_help_panel=RUNNING),
]
Resume = Annotated[Path | None, typer.Option(help="Continue the run in this folder.", rich_help_panel=RUNNING)]
HelpAll = Annotated[bool, typer.Option("--help-all", help="Show every flag.", is_eager=True, callback=_show_every_flag)]
RunFolder = Annotated[Path, typer.Argument(help="A finished run's folder.")]
Calibrate = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="A table of normal rows from new devices, from which to learn their scale."),
]
FalseAlarmRate = Annotated[
    float | None,
    typer.Option(metavar="X", help="Move the threshold so that this share of the normal rows is above it."),
]


@app.command(epilog=_EXAMPLES)
@_with_settings(_FIELDS)
def run(
    hetero: Hetero = False,
    config_file: ConfigFile = None,
    resume: Resume = None,
    _help_all: HelpAll = False,
    **flags: Any,
) -> None:
    """Simulate one federation, and write its verdict, model and report to a folder."""
    settings = _given(flags, config_file, hetero)
    config = Config.checked(settings)
    from . import terminal
    from .simulation import Run

    with Run.resumed(resume, settings) if resume else Run.new(config) as started:
        terminal.show_setup(started.setup)
        try:
            with terminal.run_bar(started.setup.settings, started.server.state.rounds) as (on_round, on_piece):
                results = started.finish(on_round, on_piece=on_piece)
        except KeyboardInterrupt:
            LOG.warning("Carry on with --resume %s", started.folder)
            raise
    terminal.show_results(results)


@app.command(
    "inspect", epilog="Example: flwr-iot inspect sensors.csv --target fault --clients 10 --partition dirichlet"
)
@_with_settings(_ABOUT_THE_TABLE)
def inspect_command(
    table: Annotated[str | None, typer.Argument(help="The same as --data.")] = None,
    hetero: Hetero = False,
    config_file: ConfigFile = None,
    _help_all: HelpAll = False,
    **flags: Any,
) -> None:
    """Show how a table would be read and split, and check it for leaks, without training."""
    config = Config.checked(_given(flags | {"data": table or flags["data"]}, config_file, hetero))
    from . import inspection, terminal

    terminal.show_inspection(inspection.inspect(config))


@app.command(epilog="Example: flwr-iot study uppsala --quick --data power.csv --out uppsala")
def study(
    name: Annotated[
        str,
        typer.Argument(
            help="A TOML file, or a built-in study: fleets, methods, algorithms, faults, privacy, weinger or uppsala."
        ),
    ],
    out: Annotated[
        Path, typer.Option(help="The folder for the results. Runs that are already in it are not repeated.")
    ],
    data: Annotated[
        str | None, typer.Option(help="A table to use in place of the study's own, or a folder of tables.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="The column to predict in that table.")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Try the study out with at most two seeds and four rounds.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="How many runs to do at once.", show_default="one for each core")
    ] = None,
    ray_address: Annotated[str | None, typer.Option(help="Run on the Ray cluster at this address.")] = None,
) -> None:
    """Compare methods over several seeds, in tables and figures."""
    from . import terminal
    from .studies.runner import run_study

    with terminal.study_bar() as on_run:
        result = run_study(name, out, data, target, quick, workers, ray_address, on_run)
    terminal.show_study(result)
    if result.failures:
        raise RunFailedError(f"{len(result.failures)} of the study's runs failed. The report holds the others.")


@app.command(epilog="Example: flwr-iot predict runs/earlier new.csv --out alarms.csv")
def predict(
    run_dir: RunFolder,
    table: Annotated[
        str,
        typer.Argument(help="The rows to score, or - for CSV or JSON Lines on standard input. Columns match by name."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A new CSV file for the predictions.", show_default="standard output, if TABLE is -"),
    ] = None,
    decimal: Annotated[str | None, typer.Option(click_type=click.Choice([".", ","]), help="The decimal mark.")] = None,
    client: Annotated[
        str | None, typer.Option(help="The device that the rows are from, if the table does not say.")
    ] = None,
    state: Annotated[
        Path | None, typer.Option(help="A file in which to keep each device's history and alarms between calls.")
    ] = None,
    calibrate: Calibrate = None,
    false_alarm_rate: FalseAlarmRate = None,
) -> None:
    """Predict the rows of a new table or a stream with a finished run's model."""
    if table != "-" and out is None:
        raise SettingsError("Name a file for the predictions with --out.")
    from . import prediction

    options: dict[str, Any] = {
        "decimal": decimal, "client": client, "state": state, "calibrate": calibrate,
        "false_alarm_rate": false_alarm_rate,
    }  # fmt: skip
    if table == "-":
        with prediction.Stream(run_dir, **options) as stream:
            stream.follow(sys.stdin, out)
    elif out is not None:
        from . import terminal

        terminal.show_prediction(prediction.predict(run_dir, table, out, **options), out)


@app.command(epilog="Example: flwr-iot export runs/earlier --out detector.onnx")
def export(
    run_dir: RunFolder,
    out: Annotated[
        Path | None, typer.Option(help="A new file: .onnx, or .h for C.", show_default="model.onnx in the run's folder")
    ] = None,
    client: Annotated[
        str | None, typer.Option(help="Export this device's personal model, and not the global one.")
    ] = None,
    calibrate: Calibrate = None,
    false_alarm_rate: FalseAlarmRate = None,
) -> None:
    """Write a run's model as one ONNX file or C header, which takes raw readings as its input."""
    from . import exports

    path = exports.export(
        run_dir, out, client=client, calibrate=calibrate, false_alarm_rate=false_alarm_rate, tell=print
    )
    print(f"Wrote {path}")


@app.command(epilog="Example: flwr-iot deploy --server hub.example.com --devices pump-1,pump-2,pump-3 --out plant")
def deploy(
    server: Annotated[str, typer.Option(help="The host name or IP address by which the devices reach this machine.")],
    devices: Annotated[str, typer.Option(help="The devices' names, as A,B,C.")],
    out: Annotated[Path, typer.Option(help="A new folder, or an earlier one to add these devices to.")],
    port: Annotated[int, typer.Option(min=1, max=65_535, help="The port that the devices connect to.")] = 8443,
) -> None:
    """Write the certificates, keys and scripts for training on real devices, and print how to start."""
    from .deployment.kit import write_kit

    print(write_kit(server, port, [name.strip() for name in devices.split(",") if name.strip()], out))


@app.command(epilog="Example: flwr-iot fetch power --out data")
def fetch(
    name: Annotated[str | None, typer.Argument(help="The data set. Leave it out to list them.")] = None,
    out: Annotated[Path, typer.Option(help="The folder to download to.")] = Path("data"),
) -> None:
    """Download a public data set to try flwr-iot on."""
    from .datasets.fetch import catalogue, fetch

    print(fetch(name, out) if name else catalogue())


def _guarded(command: typer.Typer) -> None:
    """Run a command so that every expected failure ends in one message and its exit status."""

    def interrupt(_number: int, _frame: object) -> None:
        raise KeyboardInterrupt

    class ToStderr(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print(record.getMessage(), file=sys.stderr)  # looked up now, so that a progress bar can make room

    # Collecting garbage would take a fifth of the imports' time, and a third of a second on the way out.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, interrupt)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    LOG.addHandler(ToStderr())
    LOG.propagate = False
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (SettingsError, DataError, RunFailedError, OSError, MemoryError) as error:
        bad_input = isinstance(error, SettingsError | DataError)
        print(f"Error: {str(error) or 'out of memory.'}", file=sys.stderr)
        sys.exit(BAD_INPUT if bad_input else FAILED)
    except ModuleNotFoundError as error:  # a device's install leaves some out
        sys.exit(f"Error: {error}. Install the whole of flwr-iot for this.")


def main() -> None:
    _guarded(app)


def run_command() -> None:
    alone = typer.Typer(**_APP_SETTINGS)
    alone.command(epilog=_EXAMPLES)(run)
    _guarded(alone)
