"""`recurra forecast`."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from recurra.errors import InputError

PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
KEYWORDS = "absent|cap|date_order|decimal|duplicates|floor|freq|future|id|missing|sheet|target|time|tz"


def _column(help: str) -> Any:
    return Option(metavar="COL", help=help, rich_help_panel="Columns")


def _reading(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="Reading the table")


def _model(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="Model")


def forecast(
    table: Annotated[Path, Argument(metavar="TABLE", help="A CSV, TSV, gz, Excel or Parquet file.")],
    horizon: Annotated[int | None, Option(metavar="N", help="Steps to forecast.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the CSV here, not to standard output.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw history, forecast and bands.")] = None,
    quantiles: Annotated[
        list[str] | None, Option(metavar="Q,Q", help="Levels to forecast; 0.1,0.9 by default.")
    ] = None,
    quiet: Annotated[bool, Option("--quiet", help="Print nothing but the forecast and errors.")] = False,
    time: Annotated[list[str] | None, _column("The time; repeat it for a time spread over columns.")] = None,
    target: Annotated[list[str] | None, _column("What to forecast; all columns of numbers by default.")] = None,
    id: Annotated[list[str] | None, _column("What tells series apart.")] = None,
    past: Annotated[list[str] | None, _column("A covariate known only up to the present.")] = None,
    static: Annotated[list[str] | None, _column("A covariate that is constant within a series.")] = None,
    future: Annotated[
        Path | None, Option(metavar="FILE", help="A table of covariates known in advance.", rich_help_panel="Columns")
    ] = None,
    sheet: Annotated[str | None, _reading("NAME", "The sheet of a workbook.")] = None,
    missing: Annotated[list[str] | None, _reading("VALUE", "What stands for a missing value, such as -200.")] = None,
    decimal: Annotated[str | None, _reading("MARK", "The decimal mark: . or ,")] = None,
    date_order: Annotated[str | None, _reading("ORDER", "dmy, mdy or ymd.")] = None,
    encoding: Annotated[str | None, _reading("NAME", "The text encoding, such as cp1251 or shift_jis.")] = None,
    freq: Annotated[
        str | None, _reading("STEP", "The step, which times move to: 15min, h, D, B, W, MS, QS, YS.")
    ] = None,
    duplicates: Annotated[str | None, _reading("HOW", "Combine rows of one time: sum, mean or last.")] = None,
    absent: Annotated[str | None, _reading("WHAT", "A step with no row is a zero (sales lines) or a gap.")] = None,
    tz: Annotated[str | None, _reading("ZONE", "The zone of local times, such as Europe/Berlin.")] = None,
    floor: Annotated[float | None, _model("X", "Forecast nothing below this.")] = None,
    cap: Annotated[float | None, _model("X", "Forecast nothing above this.")] = None,
    save: Annotated[Path | None, _model("DIR", "Save the fitted forecaster.")] = None,
    model: Annotated[Path | None, _model("DIR", "Use a saved forecaster, without fitting.")] = None,
    no_fit: Annotated[
        bool, Option("--no-fit", help="Use the pretrained xLSTM as it is.", rich_help_panel="Model")
    ] = False,
    season: Annotated[int | None, _model("N", "Steps in the main season.")] = None,
    minutes: Annotated[float | None, _model("M", "Time for fine-tuning the xLSTM.")] = None,
    seed: Annotated[int | None, _model("S", "Seed of the fine-tuning.")] = None,
) -> None:
    """Forecast the series in a table, and write the forecast as CSV."""
    _check_outputs([table, future], out, plot, save)
    if model is None and horizon is None:
        raise InputError("give the number of steps to forecast with --horizon")
    if model is not None and any(option is not None for option in (save, past, static, season, minutes, seed)):
        raise InputError(
            "--model fits nothing, so it takes none of --save, --past, --static, --season, --minutes, --seed"
        )
    if no_fit and any(option is not None for option in (model, save, past, static, minutes, seed)):
        raise InputError("--no-fit takes none of --model, --save, --past, --static, --minutes, --seed")
    try:
        levels = [float(level) for text in quantiles or () for level in text.replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"--quantiles takes numbers such as 0.1,0.9: {error}") from error

    from recurra import storage
    from recurra.forecast import Forecaster
    from recurra.forecast.plot import plot as draw
    from recurra.tables import read_table, to_csv
    from recurra.tables.preparing import Rules

    columns: dict[str, Any] = {"time": time, "target": target, "id": id, "past": past, "static": static}
    rules: dict[str, Any] = {"freq": freq, "duplicates": duplicates, "absent": absent, "tz": tz}
    with _speaking_of_flags(quiet) as say:
        if model is None:
            Forecaster(horizon or 0, levels, floor=floor, cap=cap)  # Refuses bad options before a long read.
        else:
            forecaster = Forecaster.load(model)
            if horizon is not None and not 1 <= horizon <= forecaster.horizon:
                raise InputError(
                    f"the saved forecaster reaches from 1 to {forecaster.horizon} steps ahead, not {horizon}"
                )
            forecaster.quantiles = levels or forecaster.quantiles
            forecaster.floor = forecaster.floor if floor is None else floor
            forecaster.cap = forecaster.cap if cap is None else cap
            rules = {name: rules[name] or saved for name, saved in asdict(forecaster.rules).items()}
            forecaster.rules = Rules(**rules)
            named = [name for name in forecaster.targets if name != "y" or len(forecaster.targets) > 1]
            columns |= {"target": target or named, "past": forecaster.past, "static": forecaster.static}
        columns = {role: names or () for role, names in columns.items()}
        frame = read_table(
            table,
            **columns,
            future=future,
            sheet=sheet,
            missing=missing or (),
            decimal=decimal,
            date_order=date_order,
            encoding=encoding,
            **rules,
        )
        roles, fiscal_labels = frame.attrs["roles"], frame.attrs.get("fiscal_labels")
        for note in frame.attrs["notes"]:
            say(note)
        if model is None:
            options: dict[str, Any] = {"season": season, "minutes": minutes, "seed": seed or 0, "progress": not quiet}
            options |= rules | {"floor": floor, "cap": cap}
            forecaster = Forecaster(horizon or 0, levels or (0.1, 0.9), **roles, **options)
            if not no_fit:
                forecaster.fit(frame)
        else:
            if lacking := [name for name in forecaster.future if name not in frame]:
                raise InputError(f"the saved forecaster needs {', '.join(lacking)} in a table after --future")
            if roles["future"] and not forecaster.future:
                frame = frame[frame["ds"] <= frame.dropna(subset=roles["targets"], how="all")["ds"].max()]
                say(f"the saved forecaster was fitted without {', '.join(roles['future'])}, so the plan is not used")
            expected = forecaster.targets or ["y"]
            if len(roles["targets"]) == len(expected) == 1:  # A lone target may go by another name.
                frame = frame.rename(columns={roles["targets"][0]: expected[0]})
            say(f"when it was fitted, {forecaster.report}")
        if save is not None:
            forecaster.save(save)
            say(f"saved the forecaster in {save}")

        newer = frame if no_fit or model is not None else None
        result = forecaster.predict(newer).groupby("unique_id", sort=False).head(horizon or forecaster.horizon)
        if out is None:
            typer.echo(to_csv(result, fiscal_labels), nl=False)
        else:
            with storage.replacing(out) as scratch:
                scratch.write_bytes(to_csv(result, fiscal_labels).encode())
            say(f"wrote {out}")
        if plot is not None:
            with storage.replacing(plot) as scratch:
                draw(forecaster.history(newer), result).savefig(scratch)
            say(f"wrote {plot}")


@contextmanager
def _speaking_of_flags(quiet: bool) -> Iterator[Callable[[object], None]]:
    """Gives a function that says each note once. In notes, warnings and errors, keyword arguments become flags."""
    from recurra.forecast import SeriesWarning

    said = set()

    def say(note: object) -> None:
        if not quiet and str(note) not in said:
            said.add(str(note))
            typer.echo(_with_flags(str(note)), err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("always", SeriesWarning)
        warnings.showwarning = lambda message, *_, **__: say(message)
        try:
            yield say
        except InputError as error:
            raise InputError(_with_flags(str(error))) from error


def _with_flags(text: str) -> str:
    """date_order="dmy" becomes --date-order dmy, and id=... becomes --id."""

    def flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')} {match[2] or ''}".rstrip()

    return re.sub(rf'\b({KEYWORDS})=(?:\.\.\.|"([^"]*)")', flag, text)


def _check_outputs(inputs: list[Path | None], out: Path | None, plot: Path | None, save: Path | None) -> None:
    """Refuse at once what would lose an input, or fail only after the fit."""
    if plot is not None and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"the name after --plot must end in one of {', '.join(PLOT_SUFFIXES)}")
    if out is not None and out.suffix.lower() in (*PLOT_SUFFIXES, ".xlsx", ".xls", ".ods", ".parquet", ".gz"):
        raise InputError(f"--out writes CSV, so its name should not end in {out.suffix}")
    if save is not None and save.is_file():
        raise InputError(f"--save needs a folder, and {save} is a file")
    for path in (out, plot):
        if path is not None and path.exists():
            if not path.is_file():
                raise InputError(f"{path} is no ordinary file, so it cannot be replaced")
            if any(source is not None and source.exists() and path.samefile(source) for source in inputs):
                raise InputError(f"{path} is an input, so it will not be replaced")
