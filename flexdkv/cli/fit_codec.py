"""`flexdkv fit-codec`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flexdkv.cli.console import progress_bar, say
from flexdkv.cli.jobs import start_job
from flexdkv.cli.models import DeviceOption, Dtype, DtypeOption, load_model


def fit_codec(
    model: Annotated[str, Argument(help="A Hub name or a folder.")],
    out: Annotated[Path, Argument(help="The codec file to write.")],
    text: Annotated[list[Path] | None, Option(help="Calibrate on this file; may be repeated.")] = None,
    trained: Annotated[
        bool, Option("--trained", help="Train the paper's SwiGLU encoder, not a PCA basis.")
    ] = False,
    samples: Annotated[int | None, Option(min=1, help="Default: 8, or 20,000 steps with --trained.")] = None,
    length: Annotated[int, Option(min=32, help="Tokens in a sample.")] = 2048,
    code_share: Annotated[float, Option(help="A code's width over a token's.")] = 0.25,
    hidden: Annotated[int, Option(min=1, help="Width of the trained encoder.")] = 3072,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    dtype: DtypeOption = Dtype.auto,
    device: DeviceOption = None,
) -> None:
    """Fit ResidualKV's codec to a model, for ResidualKV(codec=OUT) or ask --codec OUT."""
    start_job(model)
    from flexdkv.files import check_writable, read_text
    from flexdkv.hf.support import inspect_model
    from flexdkv.learning import residual_codec
    from flexdkv.learning.text import training_texts
    from flexdkv.methods.residual import ResidualKV
    from flexdkv.methods.residual_file import write_codec

    check_writable(out, "codec", overwrite)
    method = ResidualKV(code_share=code_share)
    texts = [read_text(path) for path in text] if text else training_texts()
    loaded, tokenizer = load_model(model, dtype, device)
    count = samples or (20_000 if trained else 8)
    batches = residual_codec.samples(tokenizer, texts, length, count)
    with progress_bar() as bar:
        task = bar.add_task("Fitting", total=count)

        def report(loss: float | None) -> None:
            bar.update(
                task, advance=1, description="Fitting" if loss is None else f"Training, loss {loss:.3f}"
            )

        if trained:
            weights = residual_codec.train_mlp(loaded, method, batches, count, hidden, report)
        else:
            weights = residual_codec.fit_pca(loaded, method, batches, report)
    write_codec(out, weights, inspect_model(loaded))
    say(f"Wrote {out}")
