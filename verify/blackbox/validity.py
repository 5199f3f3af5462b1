"""Whether an input on which a subject has raised was one that it should take."""

import re

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.core.signature import GROUP


def is_valid(source: CaseSource, case: InputCase, error: Raised) -> bool:
    if unclaimed(source, case):
        return False
    if error.kernel_fault and error.kernel_fault.hazard in ("race", "unwritten"):  # No bad value explains it.
        return True
    if error.in_compiler and case.used_dtypes != {"float32"}:  # As torch's "not implemented for 'Half'".
        return False
    takes_one_rank = "values to unpack" in error.message and re.search(r"\.(shape|size\(\))$", error.line)
    if takes_one_rank and _is_chosen(source, case):  # As in `rows, columns = x.shape`.
        return False
    if source.certain(case) or (error.is_slip and _guesses_only_numbers(source, case)):
        return True
    lacks_a_key = error.message.startswith("KeyError")  # One guessed key may call for another.
    return not lacks_a_key and _steps_plainly(source, case)


def unclaimed(source: CaseSource, case: InputCase) -> bool:
    """Whether the case has parameters that the subject may never have been meant for."""
    return "complex" in case.features or is_stray_vector(source, case)


def is_stray_vector(source: CaseSource, case: InputCase) -> bool:
    """Whether the case has a vector or a scalar, for a rule that takes only matrices. That may be the
    subject's only rule, or one that a string or a key of the group has chosen."""
    if (least := min(map(len, case.shapes))) >= 2:
        return False
    root = source.root
    if min(map(len, root.base.shapes)) >= 2:
        return isinstance(root.runner.run(root.base.but(shapes=((5,),), steps=1)), Raised)
    if least == 0 and source.runner.driver.needs == "sparse":
        return True
    if not _is_chosen(source, case):
        return False
    if least == 0:
        return True
    vector, matrix = (source.runner.run(case.but(shapes=(x,), missing=())) for x in ((5,), (4, 3)))
    return isinstance(vector, Raised) and isinstance(matrix, Completed)


def _is_chosen(source: CaseSource, case: InputCase) -> bool:
    settings = source.runner.options(case)
    is_keyed = any(x is True and name.startswith(GROUP) for name, x in settings.items())
    return is_keyed or any(isinstance(settings[x], str) for x in (*case.options, *case.region_options))


def _steps_plainly(source: CaseSource, case: InputCase) -> bool:
    """Whether its options work on its shapes. If their values were guessed, that shows them valid."""
    plain = source.base.but(shapes=case.shapes, steps=case.steps, options=case.options)
    plain = plain.but(region_options=case.region_options, dtypes=("float32",))
    return case.under_test is None and isinstance(source.runner.run(plain), Completed)


def _guesses_only_numbers(source: CaseSource, case: InputCase) -> bool:
    """Whether each guess is a positive number for an argument whose default is a number too."""
    defaults, given = source.runner.signature.defaults, source.runner.options(case)
    known = source.runner.signature.options
    guessed = case.features & (source.region.guessed | {x for x in known if not known[x].certain})
    return all(
        type(defaults.get(x)) is type(given[x]) in (int, float) and given[x] > 0
        for x in guessed & given.keys()
    )
