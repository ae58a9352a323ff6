"""Turn a traced program into a Triton function from a tuple of tiles to a tuple of tiles."""

import hashlib
import linecache
from functools import cache
from typing import Any

import triton

from recurra.kernels.gpu import arithmetic
from recurra.kernels.program import REDUCTIONS, Program

_SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "lt": "({} < {}).to(tl.float32)",
    "le": "({} <= {}).to(tl.float32)",
    "eq": "({} == {}).to(tl.float32)",
    "where": "tl.where({} != 0, {}, {})",
    **{name: f"{name}({{}}, {{width}})" for name in REDUCTIONS},
    "sqrt": "tl.sqrt_rn({})",
    **{name: f"tl.{name}({{}})" for name in ("abs", "erf", "floor", "log")},
    **{name: f"{name}({{}})" for name in ("exp", "expm1", "log1p", "logsigmoid", "sigmoid", "tanh")},
    **{name: f"{name}({{}}, {{}})" for name in ("maximum", "minimum")},
}


def _body(program: Program) -> str:
    lines: list[str] = []

    def assign(expression: str) -> str:
        lines.append(f"    v{len(lines)} = {expression}\n")
        return f"v{len(lines) - 1}"

    outputs = program.evaluate(
        [f"values[{index}]" for index in range(program.inputs)],
        lambda number: assign(f"tl.full(values[0].shape, float('{number!r}'), tl.float32)"),
        lambda primitive, *operands: assign(_SPELLINGS[primitive].format(*operands, width=program.width)),
    )
    return f"{''.join(lines)}    return ({', '.join(outputs)},)\n"


@cache
def device_function(program: Program) -> Any:
    body = _body(program)
    name = f"program_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, path = f"def {name}(values):\n{body}", f"<recurra {name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)  # Triton reads source text.
    namespace = dict(vars(arithmetic))
    exec(compile(source, path, "exec"), namespace)
    return triton.jit(namespace[name])
