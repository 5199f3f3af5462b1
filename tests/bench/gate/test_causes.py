import pytest

from truestep.bench.gate import causes

SOURCE = """
import functools

class A:
    @functools.cache
    def run(self):
        return sum(x for x in range({size}))

class B:
    def run(self): pass

def noisy(): pass
class B:
    def run(self): pass
"""


def test_functions_are_matched_by_name_and_ranked_by_the_growth_of_their_own_time(tmp_path):
    base, head = tmp_path / "base.py", tmp_path / "head.py"
    base.write_text(SOURCE.format(size=1))
    head.write_text("\n" * 10 + SOURCE.format(size=2))

    def rows(path, shift, genexpr, method, noisy):
        timed = [(5, "run", 1, 1 + genexpr), (7, "<genexpr>", genexpr, genexpr), (10, "run", method, method)]
        return [
            (str(path), line + shift, *x)
            for line, *x in (*timed, (12, "noisy", noisy, noisy), (14, "run", 1, 1))
        ]

    profiles = [
        {"base": rows(base, 0, 2, 5, 9), "head": rows(head, 10, 8, 7, noisy)} for noisy in (9, 60, 8, 9, 9)
    ]
    found = causes.compare(profiles, {("base", str(base)): "a.py", ("head", str(head)): "a.py"}, added=4)
    assert [(x.function, x.qualified_name, x.file, x.line) for x in found.grown] == [
        ("run", "A.run", "a.py", 16),
        ("run", "B.run", "a.py", 20),
    ]
    assert [x.added_seconds for x in found.grown] == pytest.approx([3, 1])
    assert [x.qualified_name for x in found.changed] == ["A.run"]
