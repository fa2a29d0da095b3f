"""Sets up ONNX Runtime as a peer for `bench`, with full graph optimization and I/O binding."""

from functools import partial

import onnxruntime

from glowbridge.core.arrays import Arrays
from glowbridge.graph.onnx_runtime.session import RunError, Session, guarded
from glowbridge.tools.bench.peers.peer import EMPTY_INPUTS, BenchCase, Peer, empty_model
from glowbridge.tools.bench.timers import Timer, timer_of


def prepare(case: BenchCase) -> Peer:
    session = case.session
    return Peer(
        f"ONNX Runtime {onnxruntime.__version__}",
        bound_timer(session, case.feeds),
        bound_timer(Session(empty_model(), optimize=True), EMPTY_INPUTS),
        session.run(case.feeds),
    )


def bound_timer(session: Session, inputs: Arrays) -> Timer:
    """Return a timer whose calls neither convert inputs nor allocate outputs."""
    binding = session.runtime.io_binding()
    allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array.copy())
    for name, array in session.run(inputs).items():
        binding.bind_ortvalue_output(name, allocate(array.shape, array.dtype))
    run = partial(session.runtime.run_with_iobinding, binding)
    try:
        guarded(run)
    except RunError:  # An output can't be bound where the model declares another shape for it.
        return timer_of(partial(session.runtime.run, session.outputs, inputs))
    return timer_of(run)
