"""Checks that text labels name classes, and matches the classes of two splits by name."""

from __future__ import annotations

import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perfnb.data.images.catalog import UNLABELLED, Catalog
from perfnb.errors import PerfnbError, listed

_NUMBER = r"[-+]?\d*\.?\d+(?:e[-+]?\d+)?"
_FUNCTION_WORDS = frozenset("a an the of on in at with and is are its to by this there".split())


def _key(name: str) -> str:
    """Normalise a name, so that Sea_Lion, sea-lion and SeaLion match, but 1-2 and 12 do not."""
    name = unicodedata.normalize("NFC", name).strip().casefold()
    name = re.sub(r"(?<=[^\W_])[\s_-](?=[^\W_])", " ", name)
    return re.sub(r"(?<!\d) | (?!\d)", "", name)


def check_text(where: object, part: Catalog) -> None:
    """Refuses captions, boxes and other text that would make a class of nearly every image."""
    names = part.classes
    each = len(part) / len(names)
    words = statistics.fmean(len(name.split()) for name in names)
    if numeric := [name for name in names if _is_numeric(name)]:
        kind, example = "boxes, lists or measurements", numeric[0]
    elif (
        sum(map(_is_sentence, names)) > len(names) / 2
        or (words >= 3 and each < 3)
        or (len(names) >= 10 and each < 1.25)
        or (len(names) > 1000 and each <= 2)
    ):
        kind, example = "captions", names[0]
    else:
        return
    raise PerfnbError(
        f"{where} has {len(names):,} different labels for {len(part):,} images, such as "
        f"{example[:60]!r}, which look like {kind}; give each image one class by its number, or "
        "use your own Dataset."
    )


def _is_numeric(text: str) -> bool:
    tokens = re.split(r"[\s,;()\[\]]+", text)
    numbers = [token for token in tokens if re.fullmatch(_NUMBER, token)]
    is_bare = len(numbers) == len(list(filter(None, tokens))) > 0
    return "\n" in text or len(numbers) >= 4 or (is_bare and not text.isdecimal())


def _is_sentence(text: str) -> bool:
    words = text.lower().split()
    return len(words) > 8 or (len(words) > 3 and sum(w in _FUNCTION_WORDS for w in words) > 1)


def check_spelling(where: object, classes: Sequence[str]) -> None:
    """Refuse ambiguous pairs such as Dog and dog. Single letters such as A and a are allowed."""
    seen: dict[str, str] = {}
    for name in classes:
        if len(name) > 1 and (other := seen.setdefault(_key(name), name)) != name:
            raise PerfnbError(
                f"{where} has the classes {other!r} and {name!r}, which differ only in case or "
                "spacing; spell them alike if they are one class, or else rename one."
            )


def _numbers(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Find each name in `classes`, ignoring case and separators unless that merges two classes."""
    exact = {name: at for at, name in enumerate(classes)}
    loose = {_key(name): at for at, name in enumerate(classes)}
    if len(loose) < len(exact):
        loose = {}
    letters = Counter(name.casefold() for name in names if len(name) == 1)
    return [
        exact.get(name, UNLABELLED if letters[_key(name)] > 1 else loose.get(_key(name), -1))
        for name in names
    ]


def share_any(names: Sequence[str], classes: Sequence[str]) -> bool:
    return any(number != UNLABELLED for number in _numbers(names, classes))


def numbered_by(classes: list[str], val: Catalog, val_name: object, train_name: object) -> Catalog:
    """Renumber the validation labels to match the training classes."""
    if classes[: len(val.classes)] == val.classes:  # this also allows duplicate names
        return replace(val, classes=classes)
    table = np.array([*_numbers(val.classes, classes), UNLABELLED])
    present = np.unique(val.labels[val.rows])
    if unknown := [val.classes[label] for label in present[table[present] == UNLABELLED]]:
        names = listed([repr(name[:40]) for name in unknown], 5)
        raise PerfnbError(
            f"{val_name} has classes that {train_name} lacks: {names}. The training classes "
            f"are named like {classes[0]!r}; rename these, remove them, or add training images."
        )
    return replace(val, labels=table[val.labels], classes=classes)
