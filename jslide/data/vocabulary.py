"""Makes a vocabulary agree with a model's labels, and rows' labels with the vocabulary."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.hierarchy import check_depth, targets_first
from jslide.errors import DataError, counted
from jslide.io.matrices import as_indicator, column_counts, make_csr, offsets_of
from jslide.io.vocabulary import Vocabulary, distinct

logger = logging.getLogger("jslide")


def updated(old: Vocabulary, new: Vocabulary, listed: Collection[str]) -> Vocabulary:
    """The labels that `new` has `listed` are in use. Any synonyms or parents of its own replace theirs."""

    def others(by_name: dict[str, list[str]]) -> dict[str, list[str]]:
        return {name: each for name, each in by_name.items() if name not in listed}

    synonyms = others(old.synonyms) if new.synonyms else old.synonyms
    parents = others(old.parents) if new.parents else old.parents
    return replace(old, synonyms=synonyms, parents=parents, retired=others(old.retired)) | new


def settled(vocabulary: Vocabulary, names: Collection[str]) -> Vocabulary:
    """One in which every link leads to one of `names`, which are the labels in use.

    A label that has one replacement hands it its title, synonyms and children. The children of one that
    has none move up to its parents.
    """
    former = {old: new for old, new in vocabulary.retired.items() if old not in names}
    for noun, links in (("parent", vocabulary.parents), ("replacement", former)):
        for name, target in ((name, target) for name, targets in links.items() for target in targets):
            if target not in names and target not in former:
                raise DataError(f"the {noun} of {name!r} is {target!r}, which is no label. Add it.")
    retired = followed(former, "replacement")
    titles, synonyms, parents = dict(vocabulary.titles), dict(vocabulary.synonyms), dict(vocabulary.parents)
    gone = {old: new or parents.get(old, []) for old, new in retired.items()}
    stand_ins = followed(gone, "parent")
    for old, heir in ((old, new[0]) for old, new in retired.items() if len(new) == 1):
        if old in titles:
            titles.setdefault(heir, titles[old])
        handed = [*synonyms.get(heir, []), titles.get(old, ""), *synonyms.get(old, [])]
        synonyms[heir] = distinct(text for text in handed if text != titles.get(heir))
        # A label that takes its parent's place is under its former grandparents.
        if old in parents.get(heir, []):
            parents[heir] = [*parents[heir], *parents.get(old, [])]

    def parents_of(name: str) -> list[str]:
        heirs = ([each for each in stand_ins[p] if each != name] if p in gone else [p] for p in parents[name])
        return distinct(parent for some in heirs for parent in some)

    return Vocabulary(
        {name: title for name, title in titles.items() if name in names},
        {name: texts for name, texts in synonyms.items() if name in names and texts},
        {name: above for name in parents if name in names and (above := parents_of(name))},
        retired,
        vocabulary.languages,
    )


def followed(links: Mapping[str, Sequence[str]], noun: str) -> dict[str, list[str]]:
    """Each key with the names at which its chains of links end."""
    ends: dict[str, list[str]] = {}
    for name in filter(links.__contains__, targets_first(links, noun)):
        ends[name] = distinct(end for target in links[name] for end in ends.get(target, [target]))
    return ends


def with_paths(vocabulary: Vocabulary, names: Iterable[str], separator: str) -> tuple[Vocabulary, list[str]]:
    """With the parents that names such as "Home > Kitchen" imply; and all names, with those of the parents.

    Where the names are codes, the titles may be the paths. A label's title becomes the last step of its path.
    """
    paths = {name: name for name in names}
    titled = {name: name if separator in name else vocabulary.titles.get(name, name) for name in paths}
    if sum(separator in path for path in titled.values()) > 2 * sum(separator in name for name in paths):
        paths = titled
    if not any(separator in path for path in paths.values()) and not vocabulary.parents:
        logger.warning(f"No label holds the path_separator {separator!r}, so there is no hierarchy.")
    owners = {path: name for name, path in paths.items()}
    roots = {path.partition(separator)[0] for path in owners if separator in path}
    titles, parents = dict(vocabulary.titles), dict(vocabulary.parents)
    for name, path in list(paths.items()):
        steps = path.split(separator)
        _check_path(path, steps, roots)
        while steps:
            if titles.get(name, paths[name]) == paths[name]:
                titles[name] = steps[-1].strip()
            if above := separator.join(steps := steps[:-1]):
                parent = owners.setdefault(above, above)
                parents[name] = distinct([*parents.get(name, []), parent])
                name, _ = parent, paths.setdefault(parent, above)
    return replace(vocabulary, titles=titles, parents=parents), list(paths)


def _check_path(path: str, steps: list[str], roots: Collection[str]) -> None:
    check_depth(path, len(steps))
    if not all(map(str.strip, steps)):
        raise DataError(f"the path {path[:80]!r} has an empty step. Fill it, or remove its separator.")
    for step, mark in ((step, mark) for step in steps[1:-1] for mark in ",;" if mark in step):
        if step.rpartition(mark)[2].strip() in roots:
            raise DataError(f"{path[:80]!r} seems to be several paths. Use --set 'label_separator={mark}'.")


def without_retired(
    labels: csr_matrix, names: Sequence[str], retired: Mapping[str, Sequence[str]], source: str
) -> tuple[csr_matrix, list[str]]:
    """Rows of labels, and the names of their columns. Each retired label gives way to its replacements."""
    if not retired or not (found := [i for i, name in enumerate(names) if name in retired]):
        return labels, list(names)
    targets = [retired.get(name, [name]) for name in names]
    kept = [name for name in names if name not in retired] + [new for i in found for new in targets[i]]
    ids = {name: i for i, name in enumerate(dict.fromkeys(kept))}
    columns = np.array([ids[name] for own in targets for name in own], np.int32)
    moves = make_csr(None, columns, offsets_of(np.array(list(map(len, targets)))), len(ids))
    uses = column_counts(labels)
    if used := [i for i in found if uses[i]]:
        dropped = sum(int(uses[i]) for i in used if not targets[i])
        logger.warning(
            f"{source}: {counted(total := int(uses[used].sum()), 'use')} of retired labels, such as "
            f"{names[used[0]]!r}: {total - dropped:,} mapped to their replacements, and {dropped:,} dropped."
        )
    return as_indicator(labels @ moves), list(ids)
