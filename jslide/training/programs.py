"""The compiled programs of a run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jslide.ops.backend import NO_TUNING, use_backend
from jslide.ops.shards import AXIS
from jslide.training.feed import Feed
from jslide.training.plan import Plan
from jslide.training.state import initial_state, sharding, state_specs
from jslide.training.step import build_tables, train_step


class Programs(NamedTuple):
    start: Any  # (seed, scales) -> state
    step: Any  # (state, tables, feed) -> state; the state is donated
    build: Any  # (state, seed) -> tables
    rebuild: Any  # (state, seed, tables) -> tables, under the same hash functions; None if not needed


@functools.lru_cache(maxsize=16)
def jitted(plan: Plan) -> Programs:
    state, whole, split = state_specs(plan), PartitionSpec(), PartitionSpec(AXIS)

    def program(function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any, **options: Any) -> Any:
        @functools.wraps(function)
        def bound(*args: Any) -> Any:
            with use_backend(plan.backend):
                return function(plan, *args)

        del bound.__wrapped__  # its signature has one argument more
        if plan.mesh is not None:
            bound = jax.shard_map(bound, mesh=plan.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        return jax.jit(bound, **options)

    compiler: dict[str, Any] = dict(NO_TUNING) if plan.backend == "pallas" else {}
    if plan.backend == "pallas" and plan.mesh is None:
        # A step is some forty kernels, most of them tiny, which a CUDA graph can then run side by side.
        compiler["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"
    return Programs(
        program(initial_state, (whole, whole), state),
        program(
            train_step,
            (state, split, whole),
            state,
            donate_argnums=0,
            keep_unused=True,
            compiler_options=compiler,
        ),
        program(build_tables, (state, whole), split),
        program(build_tables, (state, whole, split), split),
    )


def compile_programs(plan: Plan, feed: Future[Feed], keeps_functions: bool) -> Programs:
    """They compile side by side, while `feed` is made. None is traced again: another shape raises."""
    programs = jitted(plan)
    seed = jax.ShapeDtypeStruct((), jnp.uint32, sharding=sharding(plan))
    scales = jax.ShapeDtypeStruct((2,), jnp.float32, sharding=sharding(plan))
    with ThreadPoolExecutor(len(programs)) as pool:
        start = programs.start.lower(seed, scales)
        state = _placed(plan, start.out_info, state_specs(plan))
        pending = [pool.submit(start.compile)]
        build = programs.build.lower(state, seed)
        tables = _placed(plan, build.out_info, PartitionSpec(AXIS))
        building = pool.submit(build.compile)
        pending += [pool.submit(programs.step.lower(state, tables, feed.result()).compile), building]
        rebuild = programs.rebuild.lower(state, seed, tables).compile() if keeps_functions else None
        return Programs(*(future.result() for future in pending), rebuild)  # type: ignore[call-arg]


def _placed(plan: Plan, shapes: Any, specs: Any) -> Any:
    def place(spec: PartitionSpec, part: Any) -> Any:
        where = sharding(plan, spec)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where), part)

    return jax.tree.map(place, specs, shapes)
