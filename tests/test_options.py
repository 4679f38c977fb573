"""An option's declaration decides its signature, its check, and whether ranks compare it."""

import inspect
import pydoc
import re
from pathlib import Path

import attrs
import pytest

import pglife
from pglife import UsageError
from pglife._api.keywords import request_for
from pglife._api.map_call import request_for_items
from pglife._options import validation, variables
from pglife._options.declaring import Compare, declaration_of, option, with_checks
from pglife._options.options import Request, WorldOptions
from pglife._resume import key_digests

# Each field has two values here, neither of which is its default.
VALUES = {
    "kind": ("split", "stage"),
    "name": ("a", "b"),
    "parts": ({"a": (0,)}, {"a": (1,)}),
    "items": (3, 4),
    "items_digest": ("aa", "bb"),
    "ranks_each": (2, 4),
    "ranks": ([0, 1], [1, 0]),
    "backend": ("gloo", "cpu:gloo"),
    "timeout": (1, 2),
    "deadline": (1, 2),
    "reuse": (True,),
    "retries": (1, 2),
    "share": (True,),
    "resume": ("here", "there"),
    "version": (1, 2),
    "ignore": ("a", "b"),
    "stop_on": ((), "TERM"),
    "retry_on": (OSError, MemoryError),
}
NOT_BY_VALUE = {"resume": Compare.PRESENCE, "ignore": Compare.NOTHING}
OF_A_STAGE = {
    "ranks": None,
    "backend": None,
    "timeout": None,
    "deadline": None,
    "reuse": False,
    "retries": 0,
    "retry_on": Exception,
    "share": False,
    "resume": None,
    "version": None,
    "ignore": (),
    "stop_on": None,
}


@pytest.mark.parametrize("field", attrs.fields(Request), ids=lambda field: field.name)
def test_ranks_compare_every_field_unless_its_declaration_says_otherwise(field):
    declared = declaration_of(field)
    assert declared.compare is NOT_BY_VALUE.get(field.name, Compare.VALUE)
    base = {"kind": "map", "items": 1}
    if declared.only_with:
        base[declared.only_with] = VALUES[declared.only_with][0]
    without = request_for(**base).describe()
    texts = [request_for(**{**base, field.name: each}).describe() for each in VALUES[field.name]]
    assert (without in texts) == (declared.compare is Compare.NOTHING)
    assert len(set(texts)) == (len(texts) if declared.compare is Compare.VALUE else 1)


def test_a_new_field_is_checked_and_compared_with_no_further_code():
    @attrs.frozen(kw_only=True, field_transformer=with_checks)
    class Extended(Request):
        priority: int = option(1, validation.positive)
        plain: str = ""

    assert Extended(kind="stage", name="a").describe() == "stage('a')"
    given = Extended(kind="stage", name="a", priority=2, plain="b")
    assert given.describe() == "stage('a', priority=2, plain='b')"
    with pytest.raises(pglife.UsageError, match="^priority=0 is not a whole number"):
        Extended(kind="stage", priority=0)


def test_the_text_that_ranks_compare():
    given = {name: VALUES[name][-1] for name in OF_A_STAGE}
    assert request_for("stage", name="a", **given).describe() == (
        "stage('a', ranks=[1, 0], backend='cpu:gloo', timeout=2.0, deadline=2.0, reuse=True, "
        f"retries=2, share=True, resume=..., version=<{key_digests.of_plain_data(2, '')}>, "
        "stop_on=[SIGTERM], retry_on=(MemoryError))"
    )
    assert request_for("stage", name="a", version=2).describe() == "stage('a')"
    assert request_for("group", ranks=range(9)).describe() == "group(ranks=[0-8])"


def test_the_items_of_a_map_keep_the_version_that_stored_records_have():
    request = request_for("map", items=1, version=2)
    assert request_for_items(request).version == key_digests.of_plain_data(request.version, "")


def test_every_option_is_a_keyword_of_stage():
    options = {each.name for each in attrs.fields(Request) if not declaration_of(each).is_leading}
    assert options == inspect.signature(pglife.stage).parameters.keys() - {"name"}


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (pglife.stage, " ".join(OF_A_STAGE)),
        (pglife.split, "backend timeout deadline share"),
        (pglife.map, "backend timeout deadline retries retry_on resume version ignore"),
    ],
    ids=["stage", "split", "map"],
)
def test_signatures_and_help_show_each_option_with_its_default(function, names):
    parameters = inspect.signature(function).parameters
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert parameters.keys() & OF_A_STAGE.keys() == set(names.split())
    for name in names.split():
        assert parameters[name].default == OF_A_STAGE[name]
        assert str(parameters[name]) in text


@pytest.mark.parametrize(
    ("function", "arguments", "keyword"),
    [
        (pglife.stage, ["a"], "timout"),
        (pglife.stage, ["a"], "parts"),
        (pglife.split, ["a", {"b": [0]}], "retries"),
        (pglife.map, [abs, [1]], "reuse"),
    ],
)
def test_an_unknown_keyword_is_a_type_error(function, arguments, keyword):
    message = rf"^{function.__name__}\(\) got an unexpected keyword argument '{keyword}'"
    with pytest.raises(TypeError, match=message):
        function(*arguments, **{keyword: 1})


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10m", 600), (" 1h 30min ", 5400), ("90", 90), ("'2S'", 2), ("1:30:00", 5400)],
)
def test_a_duration_takes_units(text, seconds):
    assert WorldOptions(timeout=text).timeout == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "is not a duration"), ("0m", "is not above zero"), ("10:00", "could mean minutes")],
)
def test_a_bad_duration_names_its_cause(text, cause):
    with pytest.raises(UsageError, match=f"timeout='{text}' {cause}.*such as '10m'"):
        WorldOptions(timeout=text)


def test_every_variable_in_the_source_is_known():
    sources = Path(variables.__file__).parents[1].rglob("*.py")
    named = {name for each in sources for name in re.findall(r"\bPGLIFE_\w+", each.read_text())}
    assert named == set(variables.KNOWN)


def test_a_misspelt_variable_is_named_without_its_value(caplog):
    environ = {"pglife_folder": "s3://key:secret@a", "PGLIFE_X": "1", "PGLIFE_Y": ""}
    variables.warn_of_unknown({**environ, "PGLIFE_STRICT": "1"})
    first, second = caplog.messages
    assert "PGLIFE_X is set" in first
    assert "It reads PGLIFE_BACKEND, " in first
    assert second.endswith("Did you mean PGLIFE_FOLDER?")
    assert "secret" not in second
