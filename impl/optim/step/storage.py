"""A group's `state_format` and `rounding`: what they mean for a parameter, and how its state gets there."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from truestep.impl.compiler import encodings, narrowing
from truestep.impl.compiler.encodings import in_blocks, unpadded
from truestep.impl.compiler.program import COMPENSATION, Encoding, Program, codes_and_scales, encoded
from truestep.impl.optim.step import operands, sharding
from truestep.impl.spelling import did_you_mean
from truestep.impl.tensors import real, real_shape

VERSION_KEY, VERSION = "storage_version", 1

_DTYPES = {None: None, "float32": torch.float32, "bfloat16": torch.bfloat16, "8bit": None}
_ROUNDINGS = ("nearest", "stochastic", "kahan")
_HALF = (torch.float16, torch.bfloat16)
_PIECE = 1 << 14
"""The blocks that are converted at once."""

Changes = dict[str, Any]
"""To a parameter's state. None stands for a key that goes."""


class Storage(NamedTuple):
    state_format: str | None = None
    rounding: str = "nearest"

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "Storage":
        found = cls(options.get("state_format"), options.get("rounding", "nearest"))
        for name, value, allowed in zip(cls._fields, found, (tuple(_DTYPES), _ROUNDINGS), strict=True):
            if value not in allowed:
                hint = did_you_mean(str(value).removeprefix("torch."), [x for x in allowed if x])
                if hint and not isinstance(value, str):
                    hint += " Pass it as a string."
                raise ValueError(
                    f"Invalid {name}: {value!r}. Use one of {', '.join(map(repr, allowed))}.{hint}"
                )
        return found

    def refusal(self, programs: Iterable[Program], *, differentiable: bool) -> str | None:
        """Why a rule that gives these programs cannot be stored this way."""
        narrow = self.state_format in ("bfloat16", "8bit")
        if differentiable and (narrow or self.rounding != "nearest"):
            option = f"state_format={self.state_format!r}" if narrow else f"rounding={self.rounding!r}"
            return f"differentiable=True cannot be used with {option}, whose rounding has no derivative."
        for program in programs if narrow else ():
            opening = f"{program.name} cannot use state_format={self.state_format!r}"
            if self.state_format == "8bit" and (keys := narrowing.holding_weights(program)):
                return (
                    f"{opening}: its state {keys[0]!r} holds weights, which a step changes by far less than "
                    '8 bits can show. Use "bfloat16" or "float32".'
                )
            if keys := narrowing.cancelling(program):
                return (
                    f"{opening} with these options: it takes the root of a difference between "
                    f'{" and ".join(map(repr, keys))}, which rounding can bring to zero. Use "float32".'
                )
        return None

    def param_refusal(self, param: Tensor) -> str | None:
        if self.state_format == "bfloat16" and param.is_complex():
            return 'state_format="bfloat16" cannot hold complex numbers. Use "float32" or "8bit"'
        return None

    def dtype(self, param: Tensor) -> torch.dtype | None:
        """That of the state's tensors, if it is not the parameter's.

        A second moment underflows in float16, and small updates would then be divided by eps alone.
        """
        dtype = _DTYPES[self.state_format]
        if (
            self.state_format is None
            and self.rounding != "nearest"
            and param.dtype.to_real() == torch.float16
        ):
            dtype = torch.float32 if param.is_complex() else torch.bfloat16
        return dtype.to_complex() if dtype is torch.float32 and param.is_complex() else dtype

    def plain_dtype(self, param: Tensor) -> torch.dtype | None:
        """The same, or for 8 bits the dtype from which they are made."""
        return Storage("float32").dtype(param) if self.state_format == "8bit" else self.dtype(param)

    def applied(self, program: Program, param: Tensor, state: Mapping[str, Any]) -> Program:
        """`program` with the encodings that a parameter gets, whose `state` is in this format."""
        found: dict[str, Encoding] = {}
        if self.rounding != "nearest" and param.dtype.to_real() in _HALF:
            found["param"] = "kahan" if self.rounding == "kahan" else "stochastic"
        dithers = self.state_format == "bfloat16" or self.rounding != "nearest"
        for key in program.state_keys:
            if self.state_format == "8bit":
                found[key] = "8bit"
            elif dithers and state[key].dtype.to_real() in _HALF:
                found[key] = "stochastic"
        return encoded(program, tuple(found.items()))

    def conversions(
        self,
        param: Tensor,
        state: Mapping[str, Any],
        keys: Iterable[str],
        dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> Changes:
        """What brings those of `keys` that the state has into this format. It may communicate.

        With no `state_format`, a tensor gets its dtype in `dtypes` or else the parameter's. Without those
        either, it keeps its own.
        """
        changes: Changes = {}
        for key in keys:
            codes, scales = codes_and_scales(key)
            if self.state_format == "8bit":
                if key in state:
                    changes[key], (changes[codes], changes[scales]) = None, _encode(param, state[key])
                continue
            dtype = self.dtype(param) or (None if dtypes is None else dtypes.get(key, param.dtype))
            if key in state and dtype not in (None, state[key].dtype):
                changes[key] = state[key].to(dtype)
            elif key not in state and is_coded(state, key):
                changes[key] = decode(param, state[codes], state[scales], dtype or param.dtype)
            if _is_bytes(state.get(codes)):
                changes |= {codes: None, scales: None}
        compensates = self.rounding == "kahan" and param.dtype.to_real() in _HALF
        if compensates and COMPENSATION not in state:
            changes[COMPENSATION] = _bytes(param, (*real_shape(param), 2))
        elif not compensates and _is_bytes(state.get(COMPENSATION)):
            changes[COMPENSATION] = None
        return changes


def is_coded(state: Mapping[str, Any], key: str) -> bool:
    """Also if the codes are damaged, so that they are refused and not replaced by a fresh state."""
    codes, scales = codes_and_scales(key)
    return codes in state or _is_bytes(state.get(scales))


def with_notes(state: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint. Under the key of each tensor that is in 8 bits, it has the number 8.

    torch.distributed.checkpoint could not flatten a string.
    """
    notes = dict.fromkeys(sorted(rule_keys(state) - state.keys()), 8)
    return state | notes if notes else state


def without_notes(state: Mapping[str, Any]) -> Changes:
    return {key: None for key, x in state.items() if isinstance(x, int) and is_coded(state, key)}


def rule_keys(state: Mapping[str, Any]) -> frozenset[str]:
    """The state's keys as its rule knows them."""
    return frozenset(key.removesuffix("_codes") if is_encoded(key, x) else key for key, x in state.items())


def is_encoded(key: Any, value: Any) -> bool:
    """Whether an entry of a state is one of the formats' tensors of bytes."""
    return _is_bytes(value) and str(key).endswith((*codes_and_scales(""), COMPENSATION))


def zeros_in_blocks(param: Tensor, key: str) -> Changes:
    return dict(zip(codes_and_scales(key), _zeros(param), strict=True))


def apart(state: Mapping[str, Any], program: Program) -> list[str]:
    """The rule's keys that `problem` checks."""
    coded = [key for key in program.state_keys if key not in state and is_coded(state, key)]
    return [*coded, *program.per_tensor_keys]


def problem(param: Tensor, state: Mapping[str, Any], program: Program, stored_as: Storage) -> str | None:
    """What is wrong with the state's tensors that are not of their parameter's shape or kind."""
    wanted: dict[str, tuple[tuple[int, ...], bool]] = {}
    for key in program.state_keys:
        if key not in state and is_coded(state, key):
            codes, scales = codes_and_scales(key)
            wanted |= {codes: (real_shape(param), True), scales: _scales_shape(param)}
    if _is_bytes(state.get(COMPENSATION)) or (COMPENSATION in state and stored_as.rounding == "kahan"):
        wanted[COMPENSATION] = (*real_shape(param), 2), True
    for key, (shape, is_sharded) in wanted.items():
        what, value = f"its state {key!r}", state.get(key)
        if not _is_bytes(value) or (value.shape, value.device) != (shape, param.device):
            return (
                f"{what} must be a uint8 tensor of shape {shape} on {param.device}. Check that it was made "
                "for this model, and that nothing has converted it"
            )
        if sharding.placement(value) != (sharding.placement(param) if is_sharded else None):
            return (
                f"{what} is not sharded as the parameter needs. Shard the model before building the optimizer"
            )
        if not (own := sharding.local(value)).is_contiguous():
            return f"{what} is not contiguous. Pass a .contiguous() copy of it"
        if key == COMPENSATION and own.storage_offset() % 2:
            return f"{what} begins at an odd byte of its storage. Pass a .clone() of it"
        if found := operands.write_problem(what, own):
            return found
    for key in state.keys() & program.per_tensor_keys:
        what, value = f"its state {key!r}", state[key]
        is_number = isinstance(value, Tensor) and value.is_floating_point() and not value.dim()
        if not is_number or value.device != param.device:
            return f"{what} must be a 0-d floating-point tensor on {param.device}"
        if found := operands.write_problem(what, value):
            return found
    return None


def decode(param: Tensor, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor like `param`, of `dtype`."""
    result = torch.empty_like(param, dtype=dtype)
    own = _has_own_blocks(param)
    codes = sharding.local(codes) if own else sharding.whole(codes)
    pieces = zip(
        in_blocks(codes).split(_PIECE), sharding.local(scales).view(-1, 2).split(_PIECE), strict=True
    )
    values = torch.cat([encodings.decode_blocks(*piece) for piece in pieces])
    values = unpadded(values, codes)
    real(sharding.local(result)).copy_(values if own else sharding.local(sharding.like(values, param)))
    return result


def read_param(param: Tensor, state: Mapping[str, Any]) -> Tensor:
    """This rank's part as a rule sees it: in the dtype of the arithmetic, and with any compensation."""
    own: Tensor = sharding.local(param)
    if not _is_bytes(compensation := state.get(COMPENSATION)):
        return own.to(torch.promote_types(own.dtype, torch.float32))
    values = encodings.decode_compensated(real(own).unsqueeze(-1), sharding.local(compensation)).squeeze(-1)
    return torch.view_as_complex(values.contiguous()) if own.is_complex() else values


def write_param(param: Tensor, state: Mapping[str, Any], values: Tensor) -> None:
    """The reverse, to nearest."""
    own = sharding.local(param)
    if _is_bytes(compensation := state.get(COMPENSATION)):
        _, dropped = encodings.encode_compensated(real(values).unsqueeze(-1).contiguous(), real(own).dtype)
        sharding.local(compensation).copy_(dropped)
    own.copy_(values)
    torch.autograd.graph.increment_version(param)


def _encode(param: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """To nearest, since it happens once."""
    codes, scales = _zeros(param)
    own = _has_own_blocks(param)
    values = real(sharding.local(values) if own else sharding.whole(values)).detach()
    noise = encodings.halfway(values.device)
    pieces = [encodings.encode_blocks(x.float(), noise) for x in in_blocks(values).split(_PIECE)]
    new = unpadded(torch.cat([x for x, _ in pieces]), values)
    sharding.local(codes).copy_(new if own else sharding.local(sharding.like(new, param)))
    sharding.local(scales).view(-1, 2).copy_(torch.cat([x for _, x in pieces]))
    return codes, scales


def _zeros(param: Tensor) -> tuple[Tensor, Tensor]:
    return _bytes(param, real_shape(param)), _bytes(param, *_scales_shape(param))


def _bytes(param: Tensor, shape: tuple[int, ...], is_sharded: bool = True) -> Tensor:
    if is_sharded and sharding.placement(param):
        return sharding.zeros(param, shape, torch.uint8)
    return torch.zeros(shape, dtype=torch.uint8, device=param.device)


def _scales_shape(param: Tensor) -> tuple[tuple[int, ...], bool]:
    """And whether they are sharded as the parameter is. Otherwise every rank has them all."""
    return (*sharding.blocks_shape(real_shape(param)), 2), _has_own_blocks(param)


def _has_own_blocks(param: Tensor) -> bool:
    return (shard := sharding.shard_of(param)) is None or shard.whole_blocks


def _is_bytes(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype == torch.uint8
