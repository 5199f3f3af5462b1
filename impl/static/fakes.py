"""Fake tensors that work an operation out once for each layout of its operands.

This takes the place of torch's own cache. That one rebuilds each result from its sizes, which with free sizes
takes dozens of sympy operations. Here a result is a shallow copy of the first one.
"""

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch

from truestep.impl.static.sizes import SYMBOLIC

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
_GEOMETRY = "_truestep_geometry"
_PLAIN = (int, float, bool, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_NEVER_ALIKE = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}


class _Unlike(Exception):
    """Its layout does not say all there is to know about a value."""


class _Result(NamedTuple):
    meta: Tensor
    device: torch.device
    geometry: int


class Fakes(FakeTensorMode):
    """Results of one layout may share their storage, which holds nothing. It does not tell what is a view."""

    def __init__(self, sizes: ShapeEnv) -> None:
        super().__init__(shape_env=sizes)
        self._results: dict[Hashable, Any] = {}
        self._geometries: dict[Hashable, int] = {}
        self._wrappers: dict[Hashable, Tensor] = {}
        self._busy = False

    def wrapper(self, cls: type[Tensor], fake: Tensor) -> Any:
        """A tensor of the subclass with that layout, and no numbers."""
        try:
            key = self._key(fake), torch.is_inference_mode_enabled()
        except _Unlike:
            return _wrapper(cls, fake)
        if not fake._has_symbolic_sizes_strides:
            return _wrapper(cls, fake)
        with no_dispatch(), torch._C.DisableTorchFunction():
            if key not in self._wrappers:
                self._wrappers[key] = _wrapper(cls, fake).data
            return Tensor._make_subclass(cls, self._wrappers[key].data)

    def another(self, fake: Tensor) -> Tensor:
        """A new tensor with the same layout, and no history in autograd."""
        try:
            like: Tensor = self._made(self._kept(fake))
        except _Unlike:
            return fake.detach()
        return like

    def _cached_dispatch_impl(
        self, func: Any, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self._busy:  # A part of another operation, whose formula may ask what shares memory.
            return self._dispatch_impl(func, types, args, kwargs)
        key = self._key_of_call(func, args, kwargs)
        if key in self._results:
            return self._made(self._results[key])
        self._busy = True
        try:
            result = self._dispatch_impl(func, types, *self._apart(func, args, kwargs))
        finally:
            self._busy = False
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if key is None:
            for tensor in operands:  # It may have been given other sizes in place.
                vars(tensor).pop(_GEOMETRY, None)
        elif not any(x is y for x in operands for y in (result if isinstance(result, tuple) else [result])):
            with contextlib.suppress(_Unlike):
                self._results[key] = self._kept(result)
        return result

    def _apart(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The arguments, with no input in the storage of what is written, which torch may refuse."""
        if not (isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable):
            return args, kwargs
        schema = func._schema.arguments
        given = dict(zip((x.name for x in schema), args, strict=False)) | dict(kwargs)
        writes = [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
        written = [x for x in writes if isinstance(x, Tensor)]

        def own(x: Tensor) -> Tensor:
            shares = all(x is not y for y in written) and any(_is_alias_of(x, y) for y in written)
            with self:
                return x.clone() if shares else x

        return pytree.tree_map_only(FakeTensor, own, (args, kwargs))

    def _key_of_call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable | None:
        if not _depends_only_on_layout(func):
            return None
        settings = (
            torch.get_default_dtype(),
            torch._C._get_default_device(),
            torch.is_inference_mode_enabled(),
        )
        try:
            return func, settings, self._key(args), self._key(list(kwargs.items()))
        except _Unlike:
            return None

    def _key(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, FakeTensor):
            geometry = self._geometry(value)
            return geometry, value.dtype, value.fake_device, torch._C._dispatch_keys(value).raw_repr()
        if isinstance(value, list | tuple):
            return tuple(map(self._key, value))
        if isinstance(value, SYMBOLIC):
            return type(value), value.node.expr
        if value is None or isinstance(value, _PLAIN):
            return type(value), value
        raise _Unlike

    def _geometry(self, fake: Any) -> int:
        """A number for its sizes, strides and place in its storage. Reading those is slow, so it is kept."""
        if type(fake) is not FakeTensor or fake.fake_mode is not self or fake.constant is not None:
            raise _Unlike
        if _GEOMETRY not in vars(fake):
            if fake.layout != torch.strided:
                raise _Unlike
            key = self._key(
                (fake.shape, fake.stride(), fake.storage_offset(), fake.untyped_storage().nbytes())
            )
            vars(fake)[_GEOMETRY] = self._geometries.setdefault(key, len(self._geometries))
        geometry: int = vars(fake)[_GEOMETRY]
        return geometry

    def _kept(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            items = [None if x is None else self._kept(x) for x in result]
            return items if isinstance(result, list) else tuple(items)
        geometry = self._geometry(result)
        with no_dispatch(), torch._C.DisableTorchFunction():
            return _Result(result.data, result.fake_device, geometry)

    def _made(self, kept: Any) -> Any:
        if not isinstance(kept, _Result):
            return type(kept)(None if x is None else self._made(x) for x in kept)
        with no_dispatch():  # Through `data`, each counts its own versions.
            fake = FakeTensor(self, kept.meta.data, kept.device)
        vars(fake)[_GEOMETRY] = kept.geometry
        return fake


def _wrapper(cls: type[Tensor], fake: Any) -> Tensor:
    return Tensor._make_wrapper_subclass(
        cls, fake.shape, fake.stride(), fake.storage_offset(), dtype=fake.dtype, device=fake.fake_device
    )


@functools.cache
def _depends_only_on_layout(op: Any) -> bool:
    is_aten = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return is_aten and not op._schema.is_mutable and _NEVER_ALIKE.isdisjoint(op.tags)
