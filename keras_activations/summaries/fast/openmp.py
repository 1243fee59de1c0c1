"""Compiled code on a framework's own OpenMP threads.

Between two operations those threads spin, so a thread of ours would find no free core. Numba's
`parallel=True` is no way in: its OpenMP layer ends any forked process that uses it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORK = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_UNSIGNED = ir.IntType(32)
_GOMP_PARALLEL = ir.FunctionType(
    ir.VoidType(), [_WORK.as_pointer(), cgutils.voidptr_t, _UNSIGNED, _UNSIGNED]
)


def runner(task_type: Any) -> tuple[Any, Any]:
    """`run` and `receive`, which carry a value of this type to each thread."""

    @intrinsic
    def run(_: Any, entry: Any, work: Any, task: Any) -> Any:
        """Call `work` on every thread through `GOMP_parallel` at `entry`; with 0, on this one."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            entry, work, task = args
            function = builder.inttoptr(work, _WORK.as_pointer())
            data = builder.bitcast(cgutils.alloca_once_value(builder, task), cgutils.voidptr_t)
            with builder.if_else(cgutils.is_null(builder, entry)) as (alone, together):
                with alone:
                    builder.call(function, [data])
                with together:
                    # 0 takes the whole team. With a part of it, OpenMP would end the rest.
                    parallel = builder.inttoptr(entry, _GOMP_PARALLEL.as_pointer())
                    builder.call(parallel, [function, data, _UNSIGNED(0), _UNSIGNED(0)])

        return types.none(types.uintp, types.uintp, task_type), generate

    @intrinsic
    def receive(_: Any, data: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = builder.bitcast(args[0], context.get_value_type(task_type).as_pointer())
            task = builder.load(pointer)
            context.nrt.incref(builder, task_type, task)
            return task

        return task_type(types.voidptr), generate

    return run, receive


@intrinsic
def take_number(_: Any, counter: Any) -> Any:
    """`counter[0]`, which then goes up by one: no two threads get the same."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", place, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate
