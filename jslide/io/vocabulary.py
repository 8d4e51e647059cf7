"""What is known of the labels beside their names, and the languages that it is in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jslide.errors import DataError


@dataclass(frozen=True)
class Vocabulary:
    """Each mapping is by the labels' names, and leaves out the labels of which it has nothing to say."""

    titles: dict[str, str] = field(default_factory=dict)  # to display
    synonyms: dict[str, list[str]] = field(default_factory=dict)
    parents: dict[str, list[str]] = field(default_factory=dict)
    retired: dict[str, list[str]] = field(default_factory=dict)  # former labels, and any that replace each
    languages: list[str] = field(default_factory=list)

    def __or__(self, newer: Vocabulary) -> Vocabulary:
        """Where both speak of a label, `newer` wins."""
        return Vocabulary(
            self.titles | newer.titles,
            self.synonyms | newer.synonyms,
            self.parents | newer.parents,
            self.retired | newer.retired,
            newer.languages or self.languages,
        )

    def respelled(self, spell: Callable[[str], str]) -> Vocabulary:
        """With each label's name changed by `spell`, wherever it stands."""

        def links(targets: Mapping[str, list[str]]) -> dict[str, list[str]]:
            return {spell(name): distinct(map(spell, names)) for name, names in targets.items()}

        return Vocabulary(
            {spell(name): title for name, title in self.titles.items()},
            {spell(name): synonyms for name, synonyms in self.synonyms.items()},
            links(self.parents),
            links(self.retired),
            self.languages,
        )


def distinct(texts: Iterable[str]) -> list[str]:
    """In their order, and without empty ones."""
    return list(filter(None, dict.fromkeys(texts)))


def language_of(tag: str | None) -> str:
    """Such as "en" for en-GB. Empty for text that has no tag."""
    return (tag or "").lower().replace("_", "-").partition("-")[0]


def chosen_languages(found: Collection[str], wanted: Sequence[str], source: str) -> list[str]:
    """Those of a file's languages that are read, in the order in which titles are looked for."""
    chosen = [each for each in wanted if each in found] if wanted else list(found)
    if found and not chosen and "" not in found:
        raise DataError(f"it has no label in {list(wanted)}, but in {sorted(found)}. Set languages.", source)
    return distinct(chosen)
