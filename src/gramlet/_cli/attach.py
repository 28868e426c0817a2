"""`gramlet attach`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._attach.attached import attached_tables
from gramlet._attach.mlx import is_for_mlx, mlx_fault
from gramlet._cli.display import command_line, meter, print_next
from gramlet._cli.options import FirstLevel, PackPath, Revision
from gramlet._families.discovery import FAMILIES
from gramlet._pack.manifest import CALIBRATIONS, PACK_FOLDER
from gramlet._sources.config import DECODER_TYPE, ENGRAM_ADAPTER, XGRAM_ADAPTER, setting
from gramlet._sources.gguf.splits import ATTACHED_MODEL
from gramlet._sources.tensors import Checkpoint
from gramlet._util.files import read_json

SERVED = re.compile(r".*(ForCausalLM|LMHeadModel|ForConditionalGeneration)")  # by `transformers serve`


def attach(
    checkpoint: Annotated[str, Argument(help="The folder or Hub id of the original model, or a .gguf file.")],
    pack: PackPath,
    out: Annotated[Path, Argument(help="A new or empty folder to write the model to.")],
    level: FirstLevel = None,
    revision: Revision = None,
    trust_pack: Annotated[
        bool,
        Option(
            "--trust-pack",
            help="Accept the pack even if the checkpoint's table is missing or unreadable, or if the pack "
            "was fitted to another backbone.",
        ),
    ] = False,
) -> None:
    """Write a model that reads its tables from a pack.

    The backbone is hard-linked if possible, and the original tables are left out.
    """
    arguments = dict(locals())
    with meter("attaching", "bytes") as progress:
        gramlet.attach(**arguments, progress=progress)
    print(f"Attached {pack}, and wrote the model to {out}.")
    print_next(*ways_to_use(out))


def runs_in_mlx(out: Path) -> bool:
    model = Checkpoint(out.absolute())
    return is_for_mlx(model) and not mlx_fault(attached_tables(model))


def ways_to_use(out: Path) -> list[tuple[str, str]]:
    """The next steps to suggest for this kind of attached model."""
    if (model := out / ATTACHED_MODEL).exists():
        return [("serve it", command_line("run", "llama-server", "-m", model))]
    if runs_in_mlx(out):
        return [
            ("try it", command_line("run", "mlx_vlm.generate", "--model", out, "--prompt", "Hello")),
            ("serve it", command_line("run", "mlx_vlm.server", "--model", out)),
        ]
    config, name = read_json(out / "config.json"), repr(str(out))
    loading = "load it", f"gramlet.load_model({name})"
    if (out / "modules.json").exists():
        return [("embed text", f"gramlet.register(); sentence_transformers.SentenceTransformer({name})")]
    serving = "serve it", command_line("run", "transformers", "serve", out)
    if config.get("model_type") in (DECODER_TYPE, ENGRAM_ADAPTER, XGRAM_ADAPTER):
        if any((out / PACK_FOLDER).glob(CALIBRATIONS)):
            return [
                ("load it", f"gramlet.load_model({name}, bits_read=BUDGET)"),
                ("serve it", command_line("run", "--bits-read", "BUDGET", "transformers", "serve", out)),
            ]
        return [loading, serving]
    if config.get("is_encoder_decoder"):
        return [loading]
    if any(
        family.engines and family.config_key and setting(config, family.config_key) for family in FAMILIES
    ):
        return [("serve it", command_line("serve", out, program="vllm"))]
    if not any(SERVED.fullmatch(str(kind)) for kind in config.get("architectures") or ()):
        return [loading]
    return [loading, serving]
