"""Starts pytest as the project has configured it, and runs single tests in that session."""

from __future__ import annotations

import inspect
import os
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

_OVERRIDES = (
    *("addopts=", "required_plugins=", "minversion=", "filterwarnings=ignore", "log_cli=false"),
    *("strict=false", "strict_config=false", "strict_markers=false"),
)
_BLOCKED = ("faulthandler", "timeout", "randomly", "typeguard", "speed", "enabler", "sugar")
"""Plugins that act unasked: they start timers, seed each process differently, or instrument the code."""
_ARGUMENTS = (
    *("-q", "--capture=no", "--assert=plain", "-p", "benchmark", "--benchmark-enable", "--benchmark-only"),
    *(x for setting in _OVERRIDES for x in ("-o", setting)),
    *(x for name in _BLOCKED for x in ("-p", f"no:{name}")),
)
_MARKS = {"benchmark", "codspeed_benchmark"}
_SWITCH = re.compile(r"--(run|with|include|enable)?[-_]?(bench(mark)?s?|perf(ormance)?|slow)([-_]?tests?)?")
"""An option without which a conftest.py skips its benchmarks."""


def collect(
    suite: Path,
    plan: Any,
    files: list[str],
    fixture: Any,
    then: Callable[[Session], Any],
    announce: Callable[[str], None] = lambda what: None,
) -> Any:
    """Gives what `then` returns, which is called once pytest has collected these files."""
    for name in ("PYTEST_ADDOPTS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "CODSPEED_ENV"):
        os.environ.pop(name, None)
    random.seed(0)  # Parameters that are drawn at import are then the same in every process.
    config = suite / plan["config"] if plan["config"] else None
    paths = [str(suite / file) for file in files]
    places = ["-c", str(config or os.devnull), f"--rootdir={suite / plan['root']}", f"--confcutdir={suite}"]
    options: list[list[str]] = plan["options"]
    while True:
        session = Session(suite, plan, options, paths, fixture, then, announce)
        os.chdir(session.folder)
        try:
            status = pytest.main([*session.arguments(options), *places], [session])
        except ImportError as error:
            session.error = error
        if session.result:
            return session.result[0]
        # A plugin that the options name may not be installed.
        kept = [x for x in options if x[0] != "-p" or f'plugin "{x[-1]}"' not in str(session.error)]
        if kept == options:
            raise session.error or RuntimeError(f"pytest ended with {status!r} before it had collected")
        options = kept


class Session:
    """The plugin."""

    def __init__(
        self,
        suite: Path,
        plan: Any,
        options: list[list[str]],
        paths: list[str],
        fixture: Any,
        then: Callable[[Session], Any],
        announce: Callable[[str], None],
    ) -> None:
        self.folder, self._times_marked = suite / plan["folder"], plan["times_marked"]
        self._suite, self._options, self._paths = suite, options, paths
        self._whole: set[Any] = set()
        self._fixture, self._then, self._announce = fixture, then, announce
        self.benchmarks: list[tuple[str, Any]] = []
        """Each item after its file. One that a conftest.py deselects is still here."""
        self.listed: Any = None
        self.broken: dict[str, BaseException] = {}
        self.skipped: dict[str, BaseException] = {}
        self.foreign: set[str] = set()
        """The files with a test whose `benchmark` is a fixture of the project's own."""
        self.result: list[Any] = []
        self.error: BaseException | None = None
        self._went_on = False
        self._timer: Any = None
        """If the test that is running is timed as a whole."""
        self._reports: list[tuple[Any, BaseException | None]] = []

    def arguments(self, options: list[list[str]]) -> list[str]:
        return [*self._paths, *(word for option in options for word in option), *_ARGUMENTS]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_parse(self) -> Iterator[None]:
        self._note((yield))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self) -> Iterator[None]:
        self._note((yield))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_sessionstart(self) -> Iterator[None]:
        self._note((yield))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self) -> Iterator[None]:
        self._note((yield))

    def pytest_internalerror(self, excinfo: Any) -> None:
        self.error = self.error or _cause(excinfo.value)

    def _note(self, outcome: Any) -> None:
        """pytest would only print the error."""
        if outcome.excinfo and self.error is None:
            self.error = _cause(outcome.excinfo[1])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: Any, parser: Any, args: list[str]
    ) -> Iterator[None]:
        """Only after the conftest files is it known which options exist."""
        early_config.known_args_namespace.file_or_dir = self._paths
        yield
        known = []
        for option in self._options:
            parsed, unknown = parser.parse_known_and_unknown_args(option)
            if not any(x.startswith("-") for x in unknown):
                known.append([x for x in option if x not in (*parsed.file_or_dir, *unknown)])
        offered = [x for group in (parser._anonymous, *parser._groups) for x in group.options]
        switches = [x for x in offered if x.attrs().get("action") == "store_true" or x.attrs().get("const")]
        known += [[name] for switch in switches for name in switch.names() if _SWITCH.fullmatch(name)]
        args[:] = [*self.arguments(known), *args[len(self.arguments(self._options)) :]]

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: Any) -> None:
        config.pluginmanager.register(_CodSpeed(), "truestep-codspeed")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: Any) -> None:
        """Whatever a conftest.py has made of pytest-benchmark's options."""
        state = config._benchmarksession
        state.skip = state.only = state.disabled = False

    def pytest_collectstart(self, collector: Any) -> None:
        if isinstance(collector, pytest.Module):
            self._announce(f"importing {self._file(collector)}")

    @pytest.hookimpl(trylast=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: Any) -> Any:
        """A file with no test but `bench_*` functions is run with `-o python_functions=`."""
        if not (isinstance(collector, pytest.Module) and inspect.isfunction(obj)):
            return None
        if not re.match("bench|time_|perf", name) or "benchmark" not in inspect.signature(obj).parameters:
            return None
        names = [x for x, member in vars(collector.obj).items() if callable(member)]
        if any(collector.funcnamefilter(x) or collector.classnamefilter(x) for x in names):
            return None
        return list(collector._genfunctions(name, obj))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Iterator[None]:
        outcome: Any = yield
        report = outcome.get_result()
        if not report.passed:
            raised = getattr(getattr(report, "call", None), "excinfo", None)
            error = _cause(raised.value) if raised else RuntimeError(str(report.longrepr))
            where = Path(str(collector.fspath))
            for path in map(Path, self._paths):
                if where in (path, *path.parents):
                    (self.broken if report.failed else self.skipped)[self._relative(path)] = error
            if isinstance(collector, pytest.Module):  # A skip or an error here would end the whole session.
                report.outcome, report.longrepr, report.result = "passed", None, []

    def pytest_itemcollected(self, item: Any) -> None:
        code = getattr(getattr(item, "function", None), "__code__", None)
        if "benchmark" in getattr(item, "fixturenames", ()):
            definitions = item._fixtureinfo.name2fixturedefs.get("benchmark") or ()
            modules = [x.func.__module__ or "" for x in definitions if "benchmark" not in x.argnames]
            if modules and modules[-1].startswith("pytest_benchmark"):
                self.benchmarks.append((self._file(item), item))
            elif modules and not modules[-1].startswith("_pytest"):  # That is a parameter of this name.
                self.foreign.add(self._file(item))
        elif code and "getfixturevalue" in code.co_names and "benchmark" in code.co_consts:
            self.benchmarks.append((self._file(item), item))
        elif code and self._times_marked and {x.name for x in item.iter_markers()} & _MARKS:
            self.benchmarks.append((self._file(item), item))
            self._whole.add(item)

    def _file(self, node: Any) -> str:
        module = node.getparent(pytest.Module) or node
        return self._relative(Path(str(module.fspath)))

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path, self._suite)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        self._go_on()
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """pytest does not come to its loop if a folder could not be collected."""
        if (self.broken or self.skipped) and not self._went_on:
            self._go_on()

    def _go_on(self) -> None:
        self._went_on = True
        try:
            self.result.append(self._then(self))
        except BaseException as error:
            self.error = error

    def run(self, item: Any, turns: Any) -> bool:
        """False for a test that is skipped, or that fails as it is expected to."""
        timer = self._fixture["Timer"](turns, item)
        if item in self._whole:
            self._timer = timer
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        for report, error in self._reports:
            if report.failed:
                raise _cause(error) if error else AssertionError(str(report.longrepr))
        if any(report.skipped for report, _ in self._reports):
            return False
        if timer.error:  # The test has caught it.
            raise timer.error
        if not timer.used:
            used = [name for mark in item.iter_markers("usefixtures") for name in mark.args]
            asked = {*inspect.signature(item.function).parameters, *used}
            if "benchmark" in item.fixturenames and not _leads_to_benchmark(item, asked):
                return False  # It is an ordinary test, which an autouse fixture has given one.
            raise RuntimeError("the test never calls its `benchmark` fixture, so there is nothing to time")
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: Any) -> None:
        if self._timer:
            item.obj = self._timer.whole(item.obj)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> bool:
        """Once, and in this process, whatever other plugins would do."""
        runtestprotocol(item, log=False, nextitem=None)
        return True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[None]:
        """pytest-benchmark would refuse a project's wrapper around its fixture, which CodSpeed allows."""
        hidden = {x: item.funcargs.pop(x) for x in ["benchmark"] if x in (item.funcargs or ())}
        outcome: Any = yield
        if hidden:
            item.funcargs.update(hidden)
        self._reports.append((outcome.get_result(), call.excinfo and call.excinfo.value))


class _CodSpeed:
    @pytest.fixture
    def codspeed_benchmark(self, benchmark: Any) -> Any:
        return benchmark


def _leads_to_benchmark(item: Any, names: set[str]) -> bool:
    seen: set[str] = set()
    while names := names - seen:
        seen |= names
        definitions = item._fixtureinfo.name2fixturedefs
        names = {x for name in names for each in definitions.get(name) or () for x in each.argnames}
    return "benchmark" in seen


def _cause(error: BaseException) -> BaseException:
    """The project's own error, where pytest has wrapped it."""
    kind = type(error).__name__
    if kind == "FixtureLookupError":
        return LookupError(f"there is no fixture {getattr(error, 'argname', '')!r}")
    if kind in ("CollectError", "ConftestImportFailure"):
        error = error.__cause__ or error.__context__ or error
    return error
