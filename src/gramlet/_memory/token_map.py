"""DeepSeek's token map: tokens that differ only in case, accents or spacing hash alike."""

import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

LONE_SPACE = "\ue000"  # a private-use character carries a token that is one space through the stripping
UNDECODABLE = "\ufffd"


def build_token_map(tokenizer: Tokenizer) -> Tensor:
    """[tokens]: the class of each token id. Classes are numbered in order of first appearance."""
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
            normalizers.Replace(Regex(r"^ $"), LONE_SPACE),
            normalizers.Strip(),
            normalizers.Replace(LONE_SPACE, " "),
        ]
    )
    classes: dict[str | None, int] = {}
    token_map = []
    for token in range(vocabulary_size(tokenizer)):
        text = tokenizer.decode([token], skip_special_tokens=False)
        key = tokenizer.id_to_token(token) if UNDECODABLE in text else fold.normalize_str(text) or text
        token_map.append(classes.setdefault(key, len(classes)))
    return torch.tensor(token_map)


def vocabulary_size(tokenizer: Tokenizer) -> int:
    """One more than the largest id, which exceeds the token count when a vocabulary has gaps."""
    return max(tokenizer.get_vocab().values(), default=-1) + 1
