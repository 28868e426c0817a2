"""Arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str,
    Argument(help="A checkpoint folder, a .safetensors, .npy or .gguf file, a Hub id, or HUB_ID/FILE.gguf."),
]
PackPath = Annotated[str, Argument(help="A pack's folder, or its Hub id.")]
Tensors = Annotated[list[str] | None, Option(help="Take this matrix, not the recognised tables. Repeatable.")]
Threads = Annotated[int | None, Option(help="By default, one for each core.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit, for a Hub id.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace what OUT holds, once the new files are whole.")
]
FirstLevel = Annotated[int | None, Option(help="1 takes a ladder's first level alone.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Model = Annotated[str, Argument(help="A checkpoint folder, or its Hub id.")]
MaxTokens = Annotated[int, Option(help="Read this many tokens of the text at most.")]
Context = Annotated[int | None, Option(help="Tokens in a window.  [default: 512, or the model's limit]")]
Dtype = Annotated[str | None, Option(help="Of the backbone, such as float32.  [default: the checkpoint's]")]
Device = Annotated[str | None, Option(help="A device, or transformers' device_map.  [default: cpu]")]
