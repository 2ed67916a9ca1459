"""Commands that prepare data for models: embed and dataset."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from rankstream.cli.options import Algo, Cluster, Data, Json, Processes, Set, Since, Until
from rankstream.cli.output import print_json, print_table, printable, progress
from rankstream.options.values import output_file


def embed(
    table: Annotated[Path, Argument(metavar="FILE", help="A table: CSV or Parquet.")],
    column: Annotated[
        list[str],
        Option(
            metavar="[NEW=]COLUMN",
            help="A column of text. Its vectors go into the column NEW, or by default COLUMN_embedding.",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The Parquet file to write.")],
    model: Annotated[
        str, Option(metavar="NAME|DIR", help="A sentence model in ONNX: a folder, or a name on the Hugging Face Hub.")
    ] = "Xenova/all-MiniLM-L6-v2",
    json: Json = False,
) -> None:
    """Add an embedding column to a table for each of some text columns.

    Example: rankstream embed items.csv --column title -o data/tables/items.parquet
    """
    from rankstream.offline.training.embeddings import embed_table, sentence_model

    if output_file(output).suffix.lower() != ".parquet":
        raise BadParameter("its name must end in .parquet", param_hint="-o")
    pairs = (entry.rpartition("=") for entry in column)
    columns = {new or f"{old}_embedding": old for new, _, old in pairs}
    with progress() as tell:
        counts = embed_table(table, output, columns, sentence_model(model), tell)
    if json:
        print_json(counts | {"columns": list(columns)})
    else:
        kind = f"Embedding({counts['size']})"
        print(printable(f"wrote {output}: {counts['rows']:,} rows, with {', '.join(columns)} as {kind}"))
        print(f"{counts['blank']:,} texts were blank, and have no vector")


def dataset(
    algo: Algo,
    data: Data,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The folder to write all.*, or train.* and test.*, into.")
    ],
    model: Annotated[str | None, Option(metavar="NAME", help="Take this model's features, label and rows.")] = None,
    format: Annotated[
        Literal["parquet", "numpy"],
        Option(help="The format of the files. With numpy they are .npz files that hold X and y."),
    ] = "parquet",
    split: Annotated[
        Literal["time", "stratified"] | None, Option(help="Split the rows into a training part and a test part.")
    ] = None,
    test_share: Annotated[
        float, Option(min=0.001, max=0.999, help="The share of the rows that goes into the test part.")
    ] = 0.2,
    seed: Annotated[int, Option(min=0, help="The random seed of a stratified split.")] = 0,
    require: Annotated[
        list[str] | None,
        Option(metavar="FEATURE", help="After the split, drop the rows in which this feature is missing."),
    ] = None,
    since: Since = None,
    until: Until = None,
    set_: Set = None,
    processes: Processes = None,
    cluster: Cluster = None,
    json: Json = False,
) -> None:
    """Export labelled features, as training sees them, for a model that is trained elsewhere.

    Example: rankstream dataset algorithm.py --data data/shop --split time -o export
    """
    import numpy as np
    import pyarrow.parquet

    from rankstream.api import trainer
    from rankstream.offline.data.files import replacing
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments

    span: dict[str, Any] = {"since": since, "until": until}
    with progress() as tell:
        changes = parse_assignments(set_ or ())
        whole = trainer.dataset(
            algo, data, model, **span, hyperparameters=changes, processes=processes, cluster=cluster, progress=tell
        )
    parts = dict(zip(("train", "test"), whole.split(test_share, split, seed), strict=True)) if split else {"all": whole}
    written = []
    for name, part in parts.items():
        kept, path = (
            part.complete(*require) if require else part,
            output / f"{name}.{'npz' if format == 'numpy' else format}",
        )
        with replacing(path) as file:
            if format == "numpy":
                (matrix, labels), names = kept.to_numpy(), [feature.name for feature in kept.features]
                ids = {"requests": kept.requests.astype(str), "actions": kept.actions.astype(str)}
                np.savez(file, X=matrix, y=labels, features=names, **ids)  # type: ignore[arg-type]
            else:
                pyarrow.parquet.write_table(kept.to_arrow(), file)
        written.append({"file": str(path), "rows": len(kept), "dropped": len(part) - len(kept)})
    if json:
        print_json(written)
    else:
        print_table(("file", "rows", "dropped"), (list(summary.values()) for summary in written))
