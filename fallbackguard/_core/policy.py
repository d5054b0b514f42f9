"""What the options and the decisions say: may a call skip the GPU, and may it be rescued?"""

from typing import List, NamedTuple, Optional

from .._compat.devices import is_capturing
from .._compat.modes import is_symbolic, is_under_tracer, saves_through_hooks
from .._errors import CannotFallBack
from .._launch.failures import FORCED, LAUNCH, PATTERN, SIZE_DEPENDENT, Failure
from .._launch.ptx import CannotRelaunch
from .._substitutes import CPU_SUBSTITUTES
from . import cures, explain
from .blame import is_outranked, names_of
from .calls import Call, Key
from .environment import environment
from .ops import COMPILED_MODULE, EXTENSION, FUNCTION, PYBIND11, SCRIPT, Args, Kwargs, Op
from .options import Options
from .state import state
from .thread import thread


class Decided(NamedTuple):
    """A call that may skip the GPU, and why."""

    call: Call
    failure: Failure


def decided(op: Op, args: Args, kwargs: Kwargs) -> Optional[Decided]:
    """Return why the call should skip the GPU, or None if it should not."""
    options, names = state.options(), {each.name for each in names_of(op)}
    for given in (options.force, options.exclude):
        for name in names.intersection(given):
            state.ledger.match(given[name])
    # A forced function never starts, so only its backward pass has ops that its name can force.
    forced_by = names if op.is_in_backward else {op.name}
    is_forced = op.is_forced or not forced_by.isdisjoint(options.force)
    may_be_known = op.name in state.decisions.names or options.decisions is not None
    if not is_forced and (not may_be_known or is_outranked(op)):
        return None
    if not op.is_forced and not names.isdisjoint(options.exclude):
        return None
    if op.kind is PYBIND11 and op.qualified not in CPU_SUBSTITUTES:
        return None
    call = state.decisions.describe(op, args, kwargs, state.guard())
    if call.mixes_devices or is_symbolic():
        return None  # Let torch raise the user's mistake, or trace the op.
    # With nothing on the GPU an op runs on the CPU anyway. Code may make its own tensors there.
    is_on_host = call.device is None and op.cpu_substitute is None
    if is_on_host and op.kind not in (FUNCTION, COMPILED_MODULE, SCRIPT):
        return None
    if is_forced and (not is_on_host or op.kind is COMPILED_MODULE):
        return Decided(call, FORCED)
    failure = state.decisions.recall(call)
    if failure is not None and saves_through_hooks():
        return None  # Checkpointing counts the saved tensors, a failed try's too.
    if failure is None and not is_on_host:
        failure = _predicted(call, options)
    if failure is None or not _is_asked_for(failure, options):
        return None
    return Decided(call, failure)


def _predicted(call: Call, options: Options) -> Optional[Failure]:
    """Return the failure that the decisions file predicts for a call, if it does."""
    if options.decisions is None:
        return None
    op, key, store = call.op, call.key, state.decisions.store(options.decisions)
    reason = store.find(state.decisions.entry_key(key, op), environment(key.op, key.device))
    if reason is None:
        return None
    # A file does not say whether the kernel can be relaunched. One try on the GPU will.
    forward = op.forward or op
    may_be = forward.kind is EXTENSION or (forward.is_builtin and forward.facts.may_be_narrowed)
    can_relaunch = may_be and reason == LAUNCH and key.device.startswith("cuda")
    return Failure(reason, f"listed in {store.path}", can_relaunch=can_relaunch)


def _is_asked_for(failure: Failure, options: Options) -> bool:
    """Return whether a remembered failure is of a kind that these options rescue."""
    if failure.kind == PATTERN:
        patterns = [kind for kind in options.also if not isinstance(kind, str)]
        return any("launch_config" not in pattern.groupindex for pattern in patterns)
    return failure.kind == LAUNCH or failure.kind in options.also


def require_possible(call: Call, was_tried: bool) -> None:
    """Raise `CannotFallBack` if torch is recording the call, so that no fallback will do."""
    if call.op.kind is SCRIPT:  # Each of the script's nodes is asked in turn.
        return
    if was_tried and call.device is not None and is_capturing(call.device):
        reason = "a CUDA graph is being captured, and has recorded a part of the failed call"
        raise CannotFallBack(reason, explain.cure_for_capture(call.op))
    if is_under_tracer():
        raise CannotFallBack("a trace would record the detour", cures.TRACE_ON_THE_CPU)


def key_in_file(key: Key, failure: Failure) -> Key:
    """Return the key under which a decisions file lists this failure.

    No call has the option "too-large" or "compiled". So such an entry satisfies `strict`, and
    sends no call past the GPU.
    """
    if failure.is_oversized:
        return key._replace(options=key.options | {"too-large"})
    if failure.is_in_compiled_code:
        return key._replace(options=key.options | {"compiled"})
    return key


def is_listed(key: Key, op: Optional[Op], options: Options) -> bool:
    """Return whether the decisions file has an entry for a call, in any layout."""
    if options.decisions is None:
        return False
    store = state.decisions.store(options.decisions)
    return bool(store.covering(state.decisions.entry_key(key, op), environment(key.op, key.device)))


def _lists_any(ops: List[str], device: str, options: Options) -> bool:
    """Return whether the decisions file lists any call of one of these qualified names."""
    if options.decisions is None:
        return False
    store = state.decisions.store(options.decisions)
    return any(store.lists(qualified, environment(qualified, device)) for qualified in ops)


def require_allowed(call: Call, failure: Failure, options: Options) -> None:
    """Raise `CannotFallBack` if `strict` forbids the rescue."""
    op = call.op
    if not options.strict or failure is FORCED or op.kind is SCRIPT:
        return
    key = key_in_file(call.key, failure)
    # An entry for a guarded function, or for its backward pass, allows each op in it.
    around = [each.qualified for each in names_of(op)[1:]]
    if is_listed(key, op, options) or _lists_any(around, key.device, options):
        return
    if failure.kind in SIZE_DEPENDENT:
        raise CannotFallBack(
            "strict=True is set", cures.allow_under_strict(op.name, can_be_listed=False)
        )
    cure = cures.allow_under_strict(op.name, can_be_listed=True)
    raise CannotFallBack("strict=True is set", cure + _why_unlisted(key, op, failure.kind, options))


def require_relaunch_allowed(key: Key, names: List[str], options: Options) -> None:
    """Raise `CannotRelaunch` if `strict` forbids it. `key` and `names[0]` are the kernel's."""
    forced = set(names).intersection(options.force)
    for name in forced:
        state.ledger.match(options.force[name])
    listable = [key.op, *[each.qualified for each in names_of(thread.op)]]
    if options.strict and not forced and not _lists_any(listable, key.device, options):
        cure = cures.allow_under_strict(names[0], can_be_listed=True).rstrip(".")
        raise CannotRelaunch(
            f"strict=True is set. {cure}{_why_unlisted(key, None, LAUNCH, options)}"
        )


def allows_kernel(key: Key, name: str, options: Options) -> bool:
    """Return whether `force` or the decisions file names the kernel itself, and not only its op."""
    return name in options.force or _lists_any([key.op], key.device, options)


def _why_unlisted(key: Key, op: Optional[Op], reason: str, options: Options) -> str:
    if options.decisions is None:
        return ""
    store, entry_key = state.decisions.store(options.decisions), state.decisions.entry_key(key, op)
    return f"\n  {store.why_not(entry_key, reason, environment(key.op, key.device))}"
