"""What a tokenizer does, as JSON, so that two can be compared across processes and versions of transformers."""

from __future__ import annotations

from typing import Any, Callable

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FAILS = "an error"


def observe(tokenizer: Any, texts: list[str], sequences: list[list[int]]) -> dict[str, dict[str, Any]]:
    """For each aspect of the tokenizer, its value for each case. A case of `ids` or `decoding` is an index."""
    special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
    return {
        "vocabulary": tokenizer.get_vocab(),
        "roles": {role: tokenizer.special_tokens_map.get(role) for role in ROLES},
        "special": dict.fromkeys(special.union(tokenizer.all_special_tokens), True),
        "ids": {
            str(index): [_tried(tokenizer.encode, text, add_special_tokens=added) for added in (True, False)]
            for index, text in enumerate(texts)
        },
        "decoding": {
            str(index): [_tried(tokenizer.decode, ids, skip_special_tokens=skip) for skip in (False, True)]
            for index, ids in enumerate(sequences)
        },
    }


def _tried(function: Callable[..., Any], argument: Any, **options: Any) -> Any:
    """A vocabulary with no token for the unknown cannot encode every script, and a faithful copy cannot either."""
    try:
        return function(argument, **options)
    except MemoryError:
        raise
    except Exception:
        return FAILS
