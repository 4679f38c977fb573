"""An installed package that a stage names: a local one counts, and an index's gets a warning."""

import hashlib
import json

import pytest

LOCAL = {"url": "file:///home/me/shapes", "dir_info": {}}
REPOSITORY = {"url": "https://example.invalid/shapes", "vcs_info": {"vcs": "git"}}
USES = {
    "module": ("import shapes", "shapes.value()"),
    "function": ("from shapes import value", "value()"),
    "instance": ("from shapes import Shape; shape = Shape()", "shape.value()"),
    "import inside": ("", "inside()"),
}


def installed(value, version="1.0", origin=None, installer="pip"):
    """The files that an installer leaves for a distribution whose name is not its package's."""
    code = f"def value(): return {value}\nclass Shape:\n    def value(self): return {value}\n"
    metadata = "site-packages/my_shapes-1.dist-info"
    files = {
        "site-packages/shapes/__init__.py": code,
        f"{metadata}/METADATA": f"Name: my-shapes\nVersion: {version}\n",
        f"{metadata}/INSTALLER": installer,
        f"{metadata}/RECORD": f"shapes/__init__.py,{hashlib.sha256(code.encode()).hexdigest()},1\n",
    }
    return files | ({f"{metadata}/direct_url.json": json.dumps(origin)} if origin else {})


def script(use="module", options=""):
    imports, call = USES[use]
    return f"""
        import sys
        sys.path.append(os.path.abspath("site-packages"))
        {imports}
        def inside():
            import shapes
            return shapes.value()
        @pglife.stage("a", resume="run", {options})
        def run():
            total = 0
            for step in pglife.current().lockstep(range(2), keep=True):
                work()
                total += {call}
            return total
        RESULT = run()
    """


@pytest.mark.parametrize(
    ("use", "origin"), list(zip(USES, [LOCAL, REPOSITORY] * 2, strict=True)), ids=list(USES)
)
def test_a_local_package_counts_by_its_content(oracle, use, origin):
    oracle.run(script(use), files=installed(1, origin=origin))
    found, expected = oracle.compare(script(use), files=installed(2, origin=origin))
    assert found.results == expected.results == [4]
    assert "runs again, because the package shapes has changed" in found.output


def test_the_same_content_and_an_ignored_package_cost_no_progress(oracle):
    source = script(options="ignore=['shapes']")
    oracle.run(source, files=installed(1, origin=LOCAL), stop_after=1)
    assert oracle.run(source, files=installed(2, origin=LOCAL)).results == [3]
    assert oracle.run(script(), files=installed(2, origin=LOCAL)).work == 0


def test_a_module_that_was_copied_there_counts(oracle):
    files = {"site-packages/shapes.py": "def value(): return 1"}
    oracle.run(script(), files=files, stop_after=1)
    refused = oracle.run(script(), files={"site-packages/shapes.py": "def value(): return 2"})
    assert "the package shapes has changed" in refused.error


@pytest.mark.parametrize("how", [{}, {"origin": LOCAL, "installer": "conda"}], ids=["pip", "conda"])
def test_an_upgrade_from_an_index_goes_on_with_a_warning(oracle, how):
    oracle.run(script(), files=installed(1, **how), stop_after=1)
    upgraded = oracle.run(script(), files=installed(2, "2.0", **how))
    assert (upgraded.results, upgraded.work) == ([3], 1)
    assert "other versions of packages: shapes was 1.0, and is now 2.0." in upgraded.output
