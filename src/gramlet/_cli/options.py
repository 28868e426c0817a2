"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str,
    Argument(help="A checkpoint folder, a .safetensors, .npy or .gguf file, a Hub id, or HUB_ID/FILE.gguf."),
]
PackPath = Annotated[str, Argument(help="A pack's folder, or its Hub id.")]
Tensors = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A matrix to take, or a pattern like '*embed*'. Repeatable."),
]
Threads = Annotated[int | None, Option(help="By default, one for each core.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit, for a Hub id.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace what OUT holds, once the new files are whole.")
]
FirstLevel = Annotated[int | None, Option(help="1 takes a ladder's first level alone.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Model = Annotated[str, Argument(help="A checkpoint folder, or its Hub id.")]
TextField = Annotated[str | None, Option(help="The column or key that holds the text.  [default: text]")]
MaxTokens = Annotated[int, Option(help="Read this many tokens of the text at most.")]
Context = Annotated[int | None, Option(help="Tokens in a window.  [default: 512, or the model's limit]")]
Dtype = Annotated[str | None, Option(help="Of the backbone, such as float32.  [default: the checkpoint's]")]
Device = Annotated[str | None, Option(help="A device, or transformers' device_map.  [default: cpu]")]


ForModel = Annotated[bool, Option("--for-model", help="Code an n-gram table for the weights that read it.")]
FittingText = Annotated[
    list[Path] | None, Option(metavar="TEXT", help="Code a table for its model, on this text. Repeatable.")
]
ExactRows = Annotated[int | None, Option(help="Keep this many of the text's commonest tokens' rows whole.")]
