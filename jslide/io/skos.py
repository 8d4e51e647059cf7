"""SKOS vocabularies, in Turtle, N-Triples or RDF/XML. No link is followed, and nothing is fetched."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias
from xml.parsers import expat

from jslide.errors import DataError, counted
from jslide.io.streams import HEAD_BYTES, TextFile
from jslide.io.vocabulary import Vocabulary, chosen_languages, distinct, language_of

logger = logging.getLogger("jslide")

_SKOS, _XL = "http://www.w3.org/2004/02/skos/core#", "http://www.w3.org/2008/05/skos-xl#"
_PROPERTIES = {
    "http://www.w3.org/1999/02/22-rdf-syntax-ns#type": "type",
    "http://www.w3.org/2002/07/owl#deprecated": "deprecated",
    "http://purl.org/dc/terms/isReplacedBy": "replacement",
    _SKOS + "broader": "broader",
    _SKOS + "narrower": "narrower",
    _XL + "literalForm": "form",
    **{space + "prefLabel": "preferred" for space in (_SKOS, _XL)},
    **{space + name: "other" for space in (_SKOS, _XL) for name in ("altLabel", "hiddenLabel")},
}
_BASE = "relative:/"  # stands in for a file's address, so that its labels do not depend on where it lies
_SUFFIX = re.compile(r"(?i)\.(ttl|nt|rdf|owl|skos)(\.(gz|xz|bz2|zst))?$")
_TURTLE = re.compile(
    rb"""(?:\s|\#.*+)*+
        (?: @prefix\s | @base\s | (?i:prefix)\s+\S*:\s*< | (?i:base)\s+<
          | (?:<[^\s>]*>|_:\S+) \s+ (?:<[^\s>]*>|a) \s+ [<"_] )""",
    re.VERBOSE,
)
_XML = re.compile(rb"\s*<(?:\?xml\s|!--|!DOCTYPE\s|[\w:]+\s+xmlns)")

# For each property and subject, its objects. A literal has its language, which may be "", and a link None.
Graph: TypeAlias = dict[str, dict[str, list[tuple[str, str | None]]]]


def is_rdf(file: TextFile) -> bool:
    if file.binary_format():
        return False
    head = file.head()[:HEAD_BYTES]
    return bool(_SUFFIX.search(file.path) or _TURTLE.match(head) or _XML.match(head))


def read_skos(file: TextFile, wanted: Sequence[str]) -> tuple[dict[str, str], Vocabulary]:
    """The text of each concept by its URI, which is all its preferred labels; and the rest."""
    graph = _parse(file)
    retired = {uri for uri, found in graph["deprecated"].items() if found[0][0].lower() in ("true", "1")}
    retired |= graph["replacement"].keys()
    concepts = [uri for uri, types in graph["type"].items() if (_SKOS + "Concept", None) in types]
    if not (concepts := sorted(set(concepts or graph["preferred"]) - retired)):
        raise DataError("it has no skos:Concept that is in use. Give a SKOS vocabulary.", file.name)
    if any(uri.startswith("_:") for uri in concepts):
        raise DataError("a concept is a blank node, and so has no name. Give each a URI.", file.name)

    def labels(uri: str, kind: str) -> list[tuple[str, str]]:
        """In SKOS-XL, a label is a resource that has the literal."""
        objects = graph[kind].get(uri, [])
        forms = [form for link, tag in objects if tag is None for form in graph["form"].get(link, [])]
        return sorted((tag, text.strip()) for text, tag in (*objects, *forms) if tag is not None)

    tags = {tag for uri in concepts for tag, _ in labels(uri, "preferred")}
    languages = chosen_languages(sorted(tags, key=lambda tag: (tag != "en", tag)), wanted, file.name)

    def texts(uri: str, kind: str) -> list[str]:
        found = labels(uri, kind)
        return distinct(text for language in (*languages, "") for tag, text in found if tag == language)

    preferred = {uri: texts(uri, "preferred") for uri in concepts}
    synonyms = {uri: distinct([*preferred[uri][1:], *texts(uri, "other")]) for uri in concepts}
    parents, replacements = _links(graph, {*concepts, *retired}, retired, file.name)
    titles = {uri: found[0] for uri, found in preferred.items() if found}
    synonyms = {uri: found for uri, found in synonyms.items() if found}
    vocabulary = Vocabulary(titles, synonyms, parents, replacements, languages)
    return {uri: " ".join(found) for uri, found in preferred.items()}, vocabulary


def _links(
    graph: Graph, known: set[str], retired: set[str], source: str
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Parents, from `broader` and from `narrower`; and what replaces each retired concept."""
    down, up, replaced = (
        [(uri, link) for uri, links in graph[kind].items() if uri in known for link, _ in links]
        for kind in ("narrower", "broader", "replacement")
    )
    if outside := sorted({link for _, link in (*down, *replaced)} - known):
        logger.warning(
            f"{source}: ignoring {counted(len(outside), 'narrower or replacing concept')} that it does not "
            f"define, such as {outside[0]!r}."
        )
    parents, replacements = defaultdict(list), {uri: list[str]() for uri in sorted(retired)}
    for child, parent in sorted({*up, *((child, parent) for parent, child in down if child in known)}):
        parents[child].append(parent)
    for old, new in sorted(set(replaced)):
        if new in known:
            replacements[old].append(new)
    return dict(parents), replacements


def _parse(file: TextFile) -> Graph:
    import pyoxigraph as rdf  # a model predicts without it

    def name(term: object) -> str:
        return term.value.removeprefix(_BASE) if isinstance(term, rdf.NamedNode) else str(term)

    text = "".join(map(file.decode, file))
    is_xml = bool(_XML.match(text[:HEAD_BYTES].encode()))
    graph: Graph = {kind: {} for kind in _PROPERTIES.values()}
    try:
        if is_xml:
            text = re.sub(r"^\s*<\?xml[^>]*>", "", text)  # it is decoded already, whatever this declares
            # This refuses a file that is cut short, and entities that grow without bound.
            expat.ParserCreate().Parse(text, True)
        format = rdf.RdfFormat.RDF_XML if is_xml else rdf.RdfFormat.TURTLE  # of which N-Triples is a part
        for subject, predicate, value, _ in rdf.parse(text, format, base_iri=_BASE):
            if kind := _PROPERTIES.get(predicate.value):
                is_text = isinstance(value, rdf.Literal)
                found = (value.value, language_of(value.language)) if is_text else (name(value), None)
                graph[kind].setdefault(name(subject), []).append(found)
    except (SyntaxError, expat.ExpatError) as error:
        cause = f"it is not valid {'RDF/XML' if is_xml else 'Turtle'} ({str(error.args[0])[:200]!r})."
        raise DataError(f"{cause} Fix it, or export it again.", file.name, error.lineno) from None
    return graph
