"""Random programs, with shared subexpressions, cuts, several targets and higher orders."""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from truestep.verify.static.script import BINARY, UNARY, Script


@st.composite
def scripts(draw: st.DrawFn, *, smooth: bool = False) -> Script:
    """With `smooth`, there is no cut and no kink, and only data is differentiated for."""
    random, script = np.random.default_rng(draw(st.integers(0, 99))), list[dict[str, Any]]()
    rows, free = draw(st.sampled_from([3, 1, 4])), draw(st.booleans())
    shapes: dict[str, tuple[Any, ...]] = {}
    sources: dict[str, set[str]] = {}
    """What each value of the first forward pass is computed from, itself included."""

    def pick(names: Any, most: int = 1, least: int = 1) -> list[str]:
        """The latest first, so that programs grow deep."""
        return draw(st.lists(st.sampled_from(list(names)[::-1]), min_size=least, max_size=most))

    def start(op: str, name: str, shape: tuple[Any, ...], **more: Any) -> None:
        value = random.uniform(-1, 1, [rows if size == "batch" else size for size in shape]).round(3)
        script.append({"op": op, "out": name, "value": value.tolist(), **more})
        shapes[name], sources[name] = shape, {name}

    def compute(count: int, *, first_pass: bool, beginning: str | None = None) -> None:
        for number in range(count):
            (a,) = [beginning] if beginning and not number else pick(shapes)
            op = draw(st.sampled_from([x for x in (*BINARY, *UNARY) if not (smooth and x == "relu")]))
            args, shape = [a], () if op == "mean" else shapes[a]
            if op == "matmul" and len(shape) == 2:
                args += pick(name for name in shapes if shapes[name] == (2, 2))
            elif op in BINARY:
                op = "mul" if op == "matmul" else op
                args += pick(
                    x
                    for x in shapes
                    if shape[len(shape) - len(shapes[x]) :] == shapes[x] and len(shapes[x]) <= len(shape)
                )
            script.append({"op": op, "out": (out := f"t{len(script)}"), "args": args})
            shapes[out] = shape
            if first_pass:
                sources[out] = {out}.union(*(sources[name] for name in args))

    start("data", "x", ("batch", 2), stop_gradient=False, free=free)
    start("data", "z", ("batch", 2), stop_gradient=not smooth and draw(st.booleans()), free=free)
    start("parameter", "w", (2, 2), trainable=True)
    start("parameter", "b", (2,), trainable=smooth or draw(st.sampled_from([True, True, False])))
    script += [{"op": "matmul", "out": "m", "args": ["x", "w"]}, {"op": "tanh", "out": "a", "args": ["m"]}]
    script.append({"op": "mul", "out": "y", "args": ["a", "z"]})
    for name, made_from in (("m", "xwm"), ("a", "xwma"), ("y", "xwmazy")):
        shapes[name], sources[name] = shapes["x"], set(made_from)
    compute(draw(st.integers(0, 8)), first_pass=True)

    latest = None
    for order in range(draw(st.sampled_from([2, 1, 3]))):
        if latest:
            compute(draw(st.integers(1, 3)), first_pass=False, beginning=latest)
        if not smooth:
            script += [
                {"op": "set_stop_gradient", "name": x, "value": True} for x in pick(sources, 1, 0) if x != "x"
            ]
        targets = pick(shapes, 3)
        inputs = ["x", "z"] if smooth else ["x", *pick(sources, 2, 0)]
        seeds = [
            draw(st.sampled_from([None, *(x for x in shapes if shapes[x] == shapes[y])])) for y in targets
        ]
        outs = [f"g{order}_{i}" for i in range(len(inputs))]
        script.append(
            {"op": "gradients", "targets": targets, "inputs": inputs, "outs": outs, "target_gradients": seeds}
        )
        if not smooth:
            script[-1]["no_grad_set"] = pick(sources, 1, 0)
        # Later statements may use a gradient only if it is sure to exist, so `y` is among its targets.
        if smooth or draw(st.booleans()):
            cut = {s["name"] for s in script if s["op"] == "set_stop_gradient"} | {
                *script[-1].get("no_grad_set", ())
            }
            if not cut & set("xmay"):
                targets.append("y")
                seeds.append(None)
                shapes[latest := outs[0]] = shapes["x"]
    if not smooth:
        more = {"checkpoints": pick(sources, 3, 0), "no_grad_set": pick(sources, 1, 0)}
        script.append({"op": "append_backward", "loss": pick(shapes)[0], **more})
    return script
