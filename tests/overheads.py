"""Ways round two costs of tracing and lowering. Neither changes a program."""

import threading

import jax


def reuse_lowering_contexts(uses=100):
    """Lowers several programs in each MLIR context, as later releases of JAX do by themselves.

    JAX 0.10 makes a new one for every program, which takes half as long as compiling a small one.
    """
    if jax.__version_info__ >= (0, 11):
        return
    from jax._src.interpreters import mlir

    new_context = mlir.make_ir_context
    thread = threading.local()

    def context():
        if not getattr(thread, "uses_left", 0):
            thread.context = new_context()
            thread.uses_left = uses
        thread.uses_left -= 1
        return thread.context

    mlir.make_ir_context = context


def call_on_a_large_stack(function):
    """Calls a function from a frame so large that all deeper ones fit in the rest of its block.

    CPython keeps frames in blocks of 16 kB or more, and gives a block back to the system as soon as
    it is empty. A trace crosses the edge of a small block tens of thousands of times.
    """
    return function()


call_on_a_large_stack.__code__ = call_on_a_large_stack.__code__.replace(co_stacksize=2**17)
