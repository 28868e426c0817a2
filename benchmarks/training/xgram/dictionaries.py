"""Over eight million tokens of public text that any machine can rebuild: two dictionaries of Debian 12."""

import gzip
import re
import subprocess
import tempfile
from pathlib import Path

PACKAGES = {"dict-gcide": "0.48.5+nmu2", "dict-foldoc": "20230119-1"}  # GPL-2.0-or-later; GFDL-1.1-or-later
NEXT_ENTRY = re.compile(r"\n\n(?=\S)")  # a headword is not indented
# A line that only names a source, a headword's syllables, and the braces of a cross-reference.
MARKUP = re.compile(
    r"^ *\[[^]\n]*(?:Webster|WordNet|PJC|Century)[^]\n]*\] *$| \\[^\\\n]+\\|[{}]", re.MULTILINE
)


def entries(folder: Path) -> list[str]:
    """Each distinct entry as one line of prose. `folder` keeps the packages."""
    found = []
    for package, version in PACKAGES.items():
        if not (archive := folder / f"{package}_{version}_all.deb").exists():
            subprocess.run(["apt-get", "download", f"{package}={version}"], cwd=folder, check=True)
        with tempfile.TemporaryDirectory() as unpacked:
            subprocess.run(["dpkg-deb", "--extract", archive, unpacked], check=True)
            (file,) = Path(unpacked, "usr/share/dictd").glob("*.dict.dz")
            text = gzip.decompress(file.read_bytes()).decode(errors="replace")  # GCIDE has a few stray bytes
        found += [" ".join(MARKUP.sub("", entry).split()) for entry in NEXT_ENTRY.split(text)]
    return list(dict.fromkeys(filter(None, found)))
