"""`graphmill eval`: a model on a whole data set."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import graphmill_engine as gm
from graphmill.commands import arguments
from graphmill.commands.arguments import Texts
from graphmill.commands.shared import check_destination, first_device, load_model, local_settings, printable
from graphmill.wire import data_sets, json_text


def evaluate(
    model: arguments.Model,
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA",
            help="A data file, a folder of pictures, several to join by key, or a .json list of readers.",
        ),
    ],
    outputs: arguments.Outputs = None,
    reductions: Annotated[Texts, Option("--reduce", metavar="REDUCTION", help=data_sets.REDUCTION_HELP)] = None,
    save: Annotated[
        str | None, Option(metavar="FILE", help="Write the outputs to a .ctf, .csv, .jsonl, .npz, .scp or .ark file.")
    ] = None,
    summary_only: Annotated[bool, Option("--summary", help="Print the summary, not the outputs.")] = False,
    bind: Annotated[Texts, Option(metavar="INPUT=STREAM", help=data_sets.BIND_HELP)] = None,
    labels: Annotated[str | None, Option(metavar="STREAM", help=data_sets.LABELS_HELP)] = None,
    prediction: Annotated[str | None, Option(metavar="NAME", help=data_sets.PREDICTION_HELP)] = None,
    loss: Annotated[str | None, Option(metavar="NAME", help=data_sets.LOSS_HELP)] = None,
    reader: Annotated[
        Texts, Option(metavar="OPTION=VALUE", help="An option of the first file's reader, such as type=uci. Repeats.")
    ] = None,
    writer: Annotated[
        Texts, Option(metavar="OPTION=VALUE", help="An option of the writer, such as type=lusequence. Repeats.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", min=1, help="Samples in a batch. By default up to 4096.")
    ] = None,
    max_errors: Annotated[int, Option(metavar="N", min=0, help="Damaged records to leave out before giving up.")] = 0,
    dask: Annotated[str | None, Option(metavar="ADDRESS", help="Evaluate on this Dask scheduler's workers.")] = None,
    device: arguments.Device = None,
    threads: arguments.Threads = None,
    precision: arguments.Precision = None,
) -> None:
    """Evaluate a model on a data set.

    Prints the outputs as JSON Lines. With --save, --summary or a reduction over the whole set, prints a summary.
    """
    from rich.console import Console
    from rich.progress import Progress

    settings = local_settings(device=device, threads=threads, precision=precision)
    readers, root = _readers(data, _options(reader))
    asked = [data_sets.decode_reduction(text) for text in reductions or ()]
    write: Any = _options(writer) | ({"file": save} if save else {})
    if isinstance(write.get("file"), str) and Path(write["file"]).exists():
        check_destination(Path(write["file"]), [model])
    whole_set = [each for each in asked if isinstance(each.axis, tuple) and {"all", "batch"} & set(each.axis)]
    prints = not (write or summary_only or (whole_set and whole_set == asked and not outputs))
    console = Console(stderr=True)
    hidden = not console.is_terminal or (prints and sys.stdout.isatty())
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False) as bar:
        row = bar.add_task("Starting", total=1)
        summary = gm.data.evaluate(
            model if dask else load_model(model, settings),
            readers,
            root=root,
            outputs=outputs or None,
            reductions=asked,
            write=sys.stdout.buffer.write if prints else write or None,
            bind=data_sets.decode_pairs(bind, "INPUT=STREAM"),
            labels=data_sets.decode_labels(labels),
            prediction=prediction,
            loss=loss,
            batch_size=batch_size,
            max_errors=max_errors,
            # This machine's GPUs say nothing about a cluster's.
            device=settings.device[0].replace("auto", "cpu") if dask else first_device(settings),
            threads=settings.threads,
            dask=dask,
            options=settings.options,
            limits=settings.limits,
            progress=lambda share, done: bar.update(row, completed=share, description=f"{done:,} sequences"),
        )
    if not prints:
        sys.stdout.buffer.write(json_text.dumps(data_sets.encode_summary(summary)) + b"\n")
    sys.stdout.flush()
    print("\n".join(map(printable, _report(summary))), file=sys.stderr)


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
        raise gm.InputError(f"{data[0]} configures the readers, so it cannot go with --reader or with other files.")
    try:
        readers = json.loads(Path(data[0]).read_bytes())
    except (ValueError, RecursionError) as error:
        raise gm.DataError(f"{data[0]}: expected a list of readers in JSON: {error}.") from None
    return readers if isinstance(readers, list) else [readers], Path(data[0]).parent


def _report(summary: "gm.data.Summary") -> list[str]:
    bindings = ", ".join(f"{stream!r} as {key!r}" for key, stream in summary.bindings.items())
    lines = [f"Evaluated {summary.sequences:,} sequences ({summary.samples:,} samples), with {bindings}."]
    if summary.loss is not None:
        error = "" if summary.error_rate is None else f"error rate {summary.error_rate:.4%}, "
        lines.append(f"Against {summary.labels!r}: {error}loss {summary.loss:.6g} ({summary.loss_name}).")
    lines += [f"{name}: {value.flat[0]!s}" for name, value in summary.reductions.items() if value.size == 1]
    return [*lines, *summary.warnings, *(f"Left out {cause}: {count:,}." for cause, count in summary.skipped.items())]
