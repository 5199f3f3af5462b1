"""Takes one subject through every relation. This runs in a worker process."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from truestep.verify import ptx
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.finder import FaultFinder
from truestep.verify.blackbox.reach.stage import Reach
from truestep.verify.blackbox.relations import (
    agreement,
    aliasing,
    arguments,
    averages,
    basis,
    complex_values,
    conventions,
    derivatives,
    descent,
    distributed,
    effect,
    environment,
    groups,
    half,
    independence,
    kernels,
    large_effect,
    leaks,
    limits,
    long_run,
    memory,
    mistakes,
    modes,
    precision,
    protocol,
    reference,
    reloading,
    schedules,
    soundness,
    sparse,
    symmetry,
    training,
)
from truestep.verify.blackbox.relations.base import Relation
from truestep.verify.blackbox.runner import Announce
from truestep.verify.blackbox.setup import Untestable, open_runner
from truestep.verify.blackbox.wording import sentence
from truestep.verify.core.request import Request
from truestep.verify.core.results import PROPERTIES, Finding, Result, Tally
from truestep.verify.core.targets import Target

RELATIONS: tuple[type[Relation], ...] = (
    soundness.Runs,
    soundness.OwnDefaults,
    kernels.Kernels,
    soundness.Repeatable,
    soundness.Finite,
    reference.AgainstOracle,
    reference.AgainstOther,
    mistakes.InTheRule,
    precision.Float64AsReference,
    precision.Float64OnBackends,
    agreement.Backends,
    agreement.Maximize,
    descent.Descent,
    descent.Settles,
    descent.LeavesZero,
    effect.Misplaced,
    effect.Effect,
    large_effect.EffectOnLargeTensors,
    conventions.DecayShrinks,
    mistakes.InAnOption,
    conventions.PeakShortens,
    conventions.EpsShortens,
    conventions.RestsAtZero,
    limits.EachBetaActs,
    limits.ZeroIsALimit,
    limits.DecayPulls,
    limits.LooseClip,
    limits.RateAppliedOnce,
    basis.MomentumFollowsBasis,
    averages.FirstMomentDecays,
    averages.SecondMomentDecays,
    averages.MomentumDecays,
    averages.CountAdvances,
    averages.IsWritten,
    averages.Remembers,
    averages.DecayIsDecoupled,
    symmetry.Mirrored,
    symmetry.Permuted,
    symmetry.KernelShape,
    memory.ShapesKept,
    memory.GradientsKept,
    memory.ReusedBuffer,
    memory.TensorRate,
    sparse.Uncoalesced,
    sparse.SparseBesideDense,
    memory.Layout,
    memory.Neighbours,
    memory.Position,
    independence.Order,
    independence.Alone,
    independence.IdleSteps,
    independence.Frozen,
    groups.Split,
    groups.OwnOption,
    groups.OnlyGroup,
    groups.FirstGroup,
    groups.Scheduled,
    groups.ScheduledOnBackends,
    groups.AddedLater,
    schedules.UnderScheduler,
    schedules.ThroughZero,
    schedules.RecoversFromZero,
    schedules.StopsAtZero,
    schedules.TensorSchedule,
    schedules.OneGroupScheduled,
    schedules.GroupRate,
    schedules.GroupTensorRate,
    training.WeightsOnly,
    training.Resume,
    training.ResumeScheduled,
    reloading.SavingIsHarmless,
    reloading.RateChangedAfterLoad,
    reloading.WithScheduler,
    reloading.EveryStep,
    reloading.TwoGroups,
    reloading.WeightsLoadedLater,
    reloading.LoadedTwice,
    reloading.RolledBack,
    reloading.Copied,
    modes.RoundTrip,
    modes.EvalTwice,
    modes.TrainTwice,
    modes.EvalSwaps,
    modes.SavedInEval,
    complex_values.Complex,
    training.Scaler,
    training.Closure,
    protocol.FromGenerator,
    protocol.GroupFromGenerator,
    protocol.WithNames,
    arguments.WholeNumbers,
    arguments.BetasAsList,
    arguments.OneElementRate,
    protocol.WithEmptyGroup,
    protocol.WithFrozenParameter,
    protocol.Unfrozen,
    protocol.ZeroGrad,
    protocol.ZeroGradInPlace,
    protocol.StepHooks,
    protocol.ClosureOnce,
    protocol.GlobalSettings,
    protocol.KeepsStorage,
    protocol.FollowsData,
    protocol.ChangedFromOutside,
    derivatives.Derivatives,
    derivatives.FiniteDerivatives,
    half.StateFollowsFloat32,
    half.FollowsFloat32,
    half.LargeTensor,
    half.Unbiased,
    half.SmallDecay,
    long_run.StaysFinite,
    long_run.KeepsCounting,
    long_run.NoDrift,
    long_run.LateCount,
    leaks.Grows,
    leaks.GrowsWithSparse,
    leaks.KeepsGraphs,
    leaks.Freed,
    aliasing.SharedState,
    aliasing.ChangedThroughUpdate,
    environment.DefaultDtype,
    environment.CountsInDefaultDtype,
    distributed.Replicas,
    distributed.Sharded,
    distributed.OneOfTwoShards,
    environment.Compiled,
)


def examine(target: Target, request: Request, tell: Callable[[Result], None], announce: Announce) -> None:
    """`tell` gets the result so far after every property, since the process may not live to the next."""
    warnings.simplefilter("ignore")
    with ptx.for_subjects_on(request.device, or_interpreting=True):
        _examine(target, request, tell, announce)


def _examine(target: Target, request: Request, tell: Callable[[Result], None], announce: Announce) -> None:
    subject = Result(str(target), required_coverage=request.require_coverage)
    try:
        runner, base = open_runner(target, request, announce)
    except Untestable as reason:
        subject.findings.append(reason.finding)
        tell(subject)
        return
    cases = CaseSource(runner, base, thorough=request.thorough, sample=request.sample)
    subject.paths = list(map(runner.backend_name, cases.backends))
    finder, reach = FaultFinder(cases, subject.add), Reach(cases, request)
    for name in PROPERTIES:
        tally = Tally(required=name == "reference" and bool(request.spec or request.against))
        relations = [kind(cases, request) for kind in RELATIONS if kind.name == name]
        for relation in relations:
            relation.describe(subject)
        reasons = [_check(finder, relation, tally) for relation in relations]
        if name == "runs":
            reach.search(finder, tally)
        for region in reach.regions:
            kinds = (kind for kind in RELATIONS if kind.name == name and kind.in_regions)
            reasons += [_check(finder.within(region), kind(region, request), tally) for kind in kinds]
        for source in (cases, *reach.regions):
            finder.within(source).check(kernels.SeenInPassing(source, request), Tally())
        if all(reasons):
            tally.inapplicable = max(map(str, reasons), key=len, default="it was left out")
        subject.coverage = reach.coverage()
        subject.tallies[name] = tally
        for obstacle in runner.executor.obstacles():  # Whatever else holds, it can no longer pass.
            finder.report(Finding("untested", "kernels", sentence(obstacle)))
            if "kernels" in subject.tallies:
                subject.tallies["kernels"] = replace(
                    subject.tallies["kernels"], shortfall=obstacle, required=True
                )
        subject.finished = len(subject.tallies) == len(PROPERTIES)
        if name == "reference" and (wanted := request.spec or request.against):
            if gap := tally.gap():
                finder.report(Finding("untested", name, f"It could not be compared with {wanted}: {gap}"))
            else:
                subject.evidence = f"the {wanted} oracle" if request.spec else str(wanted)
        if subject.finished and (gap := subject.coverage_gap()):
            finder.report(Finding("untested", "runs", gap, cause="coverage"))
        tell(subject)
        if request.first_fault and subject.verdict == "fault":
            return
        if name == "repeatable" and finder.always_fails(name, soundness.Repeatable):
            return  # Every other property compares two runs.


def _check(finder: FaultFinder, relation: Relation, tally: Tally) -> str | None:
    """Checks the relation, or returns why it does not apply."""
    if relation.about_the_rule and finder.always_fails("reference"):
        return "its rule differs from the reference's"
    if (reason := _inapplicable(relation)) is None:
        finder.check(relation, tally if relation.tallied else Tally())
    return reason


def _inapplicable(relation: Relation) -> str | None:
    runner = relation.runner
    if relation.needs_gradients and runner.driver.needs != "gradients":
        return "the check sets dense gradients, but it needs a closure, a backward pass or sparse gradients"
    if relation.needs_groups and not runner.driver.takes_groups:
        return "it does not take parameter groups"
    return relation.inapplicable()
