"""Every way to damage one value of a config.json."""

import copy
import json

ABSENT = object()
JUNK = (ABSENT, "x", -1, 0, 1.5, [], {"a": 1}, 10**5, 2**62, 10**30, float("nan"))


def places(node):
    """Of a list, or of a table of tensors' names, the first entry stands for all."""
    keys = list(node) if isinstance(node, dict) else range(len(node))[:1] if isinstance(node, list) else ()
    for key in keys[:1] if keys and "." in str(keys[0]) else keys:
        yield (key,)
        yield from ((key, *below) for below in places(node[key]))


def damaged_configs(folder):
    """Writes each in turn, and yields what was done."""
    path = folder / "config.json"
    sound = json.loads(path.read_text())
    for *above, key in places(sound):
        for junk in JUNK:
            node = config = copy.deepcopy(sound)
            for step in above:
                node = node[step]
            if junk is ABSENT:
                del node[key]
            else:
                node[key] = junk
            path.write_text(json.dumps(config))
            yield f"{[*above, key]} is {'absent' if junk is ABSENT else junk}"
