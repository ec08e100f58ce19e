"""`graphmill eval`: a model on a whole data set."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import graphmill_engine as gm
from graphmill.commands.run import ModelArgument, local_settings
from graphmill.wire import data_sets, json_text
from graphmill_engine.errors import DataError, InputError
from graphmill_engine.host import host_cores
from graphmill_engine.pool.devices import find_devices

if TYPE_CHECKING:
    from graphmill_engine.data import Summary


def _option(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Texts = list[str] | None


def evaluate(
    model: ModelArgument,
    data: Annotated[
        list[str],
        typer.Argument(help="A data file, several to join by key, or a .json list of readers.", show_default=False),
    ],
    outputs: Annotated[
        Texts, _option("--output", "-o", metavar="NAME", help="A node to write. Repeats. By default the model's own.")
    ] = None,
    reductions: Annotated[Texts, _option("--reduce", metavar="REDUCTION", help=data_sets.REDUCTION_HELP)] = None,
    save: Annotated[
        str | None, _option(metavar="FILE", help="Write the outputs to a .ctf, .csv, .jsonl, .npz, .scp or .ark file.")
    ] = None,
    summary_only: Annotated[bool, typer.Option("--summary", help="Print the summary, not the outputs.")] = False,
    bind: Annotated[Texts, _option(metavar="INPUT=STREAM", help=data_sets.BIND_HELP)] = None,
    labels: Annotated[str | None, _option(metavar="STREAM", help=data_sets.LABELS_HELP)] = None,
    prediction: Annotated[str | None, _option(metavar="NAME", help="The node to compare with the labels.")] = None,
    loss: Annotated[str | None, _option(metavar="NAME", help=data_sets.LOSS_HELP)] = None,
    reader: Annotated[
        Texts, _option(metavar="OPTION=VALUE", help="An option of the first file's reader, such as type=uci. Repeats.")
    ] = None,
    writer: Annotated[
        Texts, _option(metavar="OPTION=VALUE", help="An option of the writer, such as type=lusequence. Repeats.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Samples in a batch.")] = None,
    max_errors: Annotated[int, typer.Option(min=0, help="Damaged records to leave out before giving up.")] = 0,
    dask: Annotated[str | None, _option(metavar="ADDRESS", help="Evaluate on this Dask scheduler's workers.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, numpy, cuda:N or auto.")] = None,
    threads: Annotated[int | None, typer.Option(help="Cores to use.")] = None,
) -> None:
    """Evaluate a model on a data set.

    Prints the outputs as JSON Lines. With --save, --summary or a reduction over the whole set, prints a summary.
    """
    from rich.console import Console
    from rich.progress import Progress

    settings = local_settings(device=device, threads=threads)
    readers, root = _readers(data, _options(reader))
    asked = [data_sets.decode_reduction(text) for text in reductions or ()]
    write: Any = _options(writer) | ({"file": save} if save else {})
    whole_set = [r for r in asked if isinstance(r.axis, tuple) and {"all", "batch"} & set(r.axis)]
    prints = not (write or summary_only or (whole_set and whole_set == asked and not outputs))
    console = Console(stderr=True)
    hidden = not console.is_terminal or (prints and sys.stdout.isatty())
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False) as bar:
        row = bar.add_task("Starting", total=1)
        summary = gm.data.evaluate(
            model,
            readers,
            root,
            outputs=outputs or None,
            reductions=asked,
            write=sys.stdout.buffer.write if prints else write or None,
            bind=data_sets.decode_pairs(bind, "INPUT=STREAM"),
            labels=data_sets.decode_labels(labels),
            prediction=prediction,
            loss=loss,
            batch_size=batch_size,
            max_errors=max_errors,
            device=_device(settings.device[0], remote=bool(dask)),
            threads=settings.threads,
            dask=dask,
            options=settings.options,
            limits=settings.limits,
            progress=lambda share, done: bar.update(row, completed=share, description=f"{done:,} sequences"),
        )
    if not prints:
        sys.stdout.buffer.write(json_text.dumps(data_sets.encode_summary(summary)) + b"\n")
    sys.stdout.flush()
    print(data_sets.printable("\n".join(_report(summary))), file=sys.stderr)


def _device(name: str, remote: bool) -> str:
    """This machine's GPUs say nothing about a cluster's."""
    if remote:
        return "cpu" if name == "auto" else name
    return find_devices([name], host_cores())[0].name


def _options(texts: Texts) -> dict[str, Any]:
    """A value is JSON if it can be, and else text."""
    options: dict[str, Any] = {}
    for name, value in data_sets.decode_pairs(texts, "OPTION=VALUE").items():
        try:
            options[name] = json.loads(value)
        except ValueError:
            options[name] = value.replace("\\t", "\t") if len(value) == 2 else value
    return options


def _readers(data: list[str], options: dict[str, Any]) -> tuple[list[Any], Path]:
    """The readers, and the folder that their paths start from."""
    if not data[0].lower().endswith(".json"):
        return [{"file": data[0], **options}, *data[1:]], Path()
    if options or data[1:]:
        raise InputError(f"{data[0]} configures the readers, so it cannot go with --reader or with other files.")
    try:
        readers = json.loads(Path(data[0]).read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{data[0]}: expected a list of readers in JSON: {error}.") from None
    return readers if isinstance(readers, list) else [readers], Path(data[0]).parent


def _report(summary: "Summary") -> list[str]:
    bindings = ", ".join(f"{stream!r} as {key!r}" for key, stream in summary.bindings.items())
    lines = [f"Evaluated {summary.sequences:,} sequences ({summary.samples:,} samples), with {bindings}."]
    if summary.loss is not None:
        error = "" if summary.error_rate is None else f"error rate {summary.error_rate:.4%}, "
        lines.append(f"Against {summary.labels!r}: {error}loss {summary.loss:.6g} ({summary.loss_name}).")
    lines += [f"{name}: {value}" for name, value in summary.reductions.items() if value.size == 1]
    return [*lines, *summary.warnings, *(f"Left out {cause}: {count:,}." for cause, count in summary.skipped.items())]
