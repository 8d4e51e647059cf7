import contextlib
import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jslide.errors import DataError
from jslide.io.label_texts import read_label_texts
from jslide.io.vocabulary import Vocabulary

QUICK = settings(max_examples=40, derandomize=True, deadline=None, database=None)
SKOS = "http://www.w3.org/2004/02/skos/core#"
TURTLE = f"""@prefix skos: <{SKOS}> . @prefix : <http://v/> .
@prefix xl: <http://www.w3.org/2008/05/skos-xl#> .
:ware a skos:Concept ; skos:prefLabel "Ware"@de, "ware"@en-GB ; skos:narrower :pot .
:pot a skos:Concept ; skos:prefLabel "pot"@en ; skos:altLabel "Topf"@de, "crock"@en ; skos:hiddenLabel "po" .
:cup a skos:Concept ; xl:prefLabel [ xl:literalForm "cup"@en ] ; skos:broader :ware .
:mug <http://purl.org/dc/terms/isReplacedBy> :cup .
:urn a skos:Concept ; <http://www.w3.org/2002/07/owl#deprecated> true .
:scheme a skos:ConceptScheme ; skos:prefLabel "all"@en .
"""
XML = f"""<?xml version="1.0" encoding="UTF-8"?><!DOCTYPE rdf:RDF [%s]>
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:skos="{SKOS}">
<skos:Concept rdf:about="#pot"><skos:prefLabel>&name;</skos:prefLabel></skos:Concept></rdf:RDF>"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabularies")

    def read(name, content, *languages, path_separator=None):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_label_texts(str(folder / name), "utf-8", languages, path_separator).spelled_as([])

    return read


@pytest.mark.parametrize("syntax", ["TURTLE", "N_TRIPLES", "RDF_XML"])
def test_skos_reads_alike_in_each_syntax_whatever_the_file_is_called(read, syntax):
    import pyoxigraph as rdf

    content = rdf.serialize(rdf.parse(TURTLE, rdf.RdfFormat.TURTLE), format=getattr(rdf.RdfFormat, syntax))
    found = read("subjects", content)
    assert found.in_use() == {"http://v/cup": "cup", "http://v/pot": "pot", "http://v/ware": "ware Ware"}
    assert found.vocabulary.respelled(lambda uri: uri.removeprefix("http://v/")) == Vocabulary(
        {"cup": "cup", "pot": "pot", "ware": "ware"},
        {"pot": ["crock", "Topf", "po"], "ware": ["Ware"]},
        {"cup": ["ware"], "pot": ["ware"]},
        {"mug": ["cup"], "urn": []},
        ["en", "de"],
    )


def test_languages_choose_the_labels_and_the_first_gives_the_titles(read):
    assert read("v.ttl", TURTLE, "de", "en").vocabulary.titles["http://v/ware"] == "Ware"
    assert read("v.ttl", TURTLE, "en").vocabulary.synonyms == {"http://v/pot": ["crock", "po"]}
    table = "uri,notation,label_en,label_fi,synonyms_fi\nu:1,7,pot,kannu,pata\n"
    assert read("v.csv", table, "fi", "en").vocabulary.synonyms == {"u:1": ["pot", "pata"]}
    found = read("v.csv", table, "en")
    assert (found.texts, found.vocabulary) == (["pot"], Vocabulary({"u:1": "pot"}, languages=["en"]))
    for name, content in (("v.ttl", TURTLE), ("v.csv", table)):
        with pytest.raises(DataError, match=r"no label in \['sv'\], but in .*'en'"):
            read(name, content, "sv")


def test_xml_may_have_entities_but_none_that_reads_a_file(read, tmp_path):
    assert read("v.rdf", XML % '<!ENTITY name "pot">').in_use() == {"#pot": "pot"}
    (tmp_path / "other").write_text("other")
    with pytest.raises(DataError, match="not valid RDF/XML"):
        read("v.rdf", XML % f'<!ENTITY name SYSTEM "{(tmp_path / "other").as_uri()}">')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TURTLE.replace(":cup a", ":cup a a"), "line 5: it is not valid Turtle"),
        ((XML % '<!ENTITY name "pot">').removesuffix("</rdf:RDF>"), "line 4: it is not valid RDF/XML"),
        ("<u:a> <u:b> <u:c> .", "no skos:Concept"),
        (f"[] a <{SKOS}Concept> .", "blank node"),
    ],
)
def test_faulty_rdf_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read("v.ttl", content)


@QUICK
@given(
    st.sampled_from([TURTLE, XML % '<!ENTITY name "pot">']),
    st.integers(0, 600),
    st.text('<>"&.;:@ \né', max_size=4),
)
def test_damaged_rdf_is_read_or_refused(read, content, at, stray):
    with contextlib.suppress(DataError):
        read("v.ttl", content[:at] + stray + content[at + 2 :])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "v.csv",
            'label,text,synonyms,parents,replaced_by\n1,ware,,,\n2,pot,"crock|pot, big",1.0,\n3,,,,2\n',
        ),
        (
            "v.csv",
            "Code;Name;Parent ID;Replaced by\n1;ware;NULL;\n2;pot;1;\n2;crock;;\n2;pot, big;1;\n3;;;2\n",
        ),
        (
            "v.tsv",
            "id\ttitle\taliases\tbroader\treplaced_by\n1\tware\t[]\t\t\n"
            "2\tpot\t['crock', 'pot, big']\t[1]\t\n3\t\t\t\t2\n",
        ),
        (
            "v.jsonl",
            '{"label": 1, "text": "ware"}\n{"label": 3, "replaced_by": 2}\n'
            '{"label": 2, "text": "pot", "synonyms": ["crock", "pot, big"], "parents": [1]}\n',
        ),
    ],
)
def test_a_table_gives_synonyms_parents_and_replacements(read, name, content):
    found, titles = read(name, content), {"1": "ware", "2": "pot"}
    assert found.in_use() == titles
    assert found.vocabulary == Vocabulary(titles, {"2": ["crock", "pot, big"]}, {"2": ["1"]}, {"3": ["2"]})


def test_a_key_that_only_a_late_record_has_is_read(read, monkeypatch):
    monkeypatch.setattr("jslide.io.streams.BLOCK_BYTES", 1 << 16)
    rows = [{"label": n, "text": "a" * 100} for n in range(1500)] + [{"label": "x", "synonyms": "b"}]
    assert read("v.jsonl", "\n".join(map(json.dumps, rows))).vocabulary.synonyms == {"x": ["b"]}


def test_a_description_is_text_but_no_title_and_commas_in_synonyms_are_pointed_out(read, caplog):
    found = read("v.csv", 'label,description,name,synonyms\n1,for tea,pot,"crock, jar"\n')
    assert (found.texts, found.vocabulary.titles) == (["for tea pot"], {"1": "pot"})
    assert "'crock, jar' is read as one synonym" in caplog.text


def test_plain_lines_may_be_paths(read):
    lines = ["Home", "Home > Pots, Pans & Woks"]
    assert read("v.txt", "\n".join(lines), path_separator=" > ").names == lines


@QUICK
@given(
    st.lists(
        st.lists(st.text("aé ,;|\"'[]", min_size=1).map("x{}y".format), min_size=1, unique=True), min_size=1
    )
)
def test_a_list_in_a_cell_keeps_its_synonyms_whole(read, lists):
    rows = [(n, "a", json.dumps(each)) for n, each in enumerate(lists)]
    csv.writer(table := io.StringIO()).writerows([("label", "text", "synonyms"), *rows])
    assert list(read("v.csv", table.getvalue()).vocabulary.synonyms.values()) == lists
