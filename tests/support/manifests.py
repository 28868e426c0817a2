"""Editing a manifest as another program might."""

import json
import zlib


def edit_manifest(folder, change):
    """Applies `change` and signs the result, as docs/reference/format.md describes."""
    body = json.loads((folder / "manifest.json").read_text())
    del body["crc32"]
    change(body)
    body["crc32"] = f"{zlib.crc32(json.dumps(body, sort_keys=True, separators=(',', ':')).encode()):08x}"
    (folder / "manifest.json").write_text(json.dumps(body))
