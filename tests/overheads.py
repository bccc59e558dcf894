"""Ways round the costs of tracing, lowering and compiling, which are most of the tests' time."""

import gc
import threading

import jax


def cut():
    """Makes tracing, lowering and compiling cheaper for the rest of this process."""
    # Tracing makes millions of objects that last, which Python would search again and again.
    gc.set_threshold(200_000, 50, 100)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    if jax.__version_info__ < (0, 11):  # These two reach into one release's internals.
        _reuse_lowering_contexts()
        _sum_float64_in_one_loop()


def run_script(code):
    """Runs code as the whole of this process's work, with these costs cut."""
    cut()
    call_on_a_large_stack(lambda: exec(code, {"__name__": "__main__"}))
    gc.freeze()  # Otherwise the interpreter searches JAX's caches for garbage as it ends.


def _reuse_lowering_contexts(uses=100):
    """Lowers several programs in each MLIR context, as later releases of JAX do by themselves.

    JAX 0.10 makes a new one for every program, which takes half as long as compiling a small one.
    """
    from jax._src.interpreters import mlir

    new_context = mlir.make_ir_context
    thread = threading.local()

    def context():
        if mlir.ir.Context.current is not None:  # A lowering inside another needs its own.
            return new_context()
        threads = threading.enumerate()  # A new one may be compiling a module of this context.
        if not getattr(thread, "uses_left", 0) or threads != thread.threads:
            thread.context = new_context()
            thread.threads = threads
            thread.uses_left = uses
        thread.uses_left -= 1
        return thread.context

    mlir.make_ir_context = context


def _sum_float64_in_one_loop():
    """Where XLA's optimizations are off, leaves out its trees of partial sums too.

    Each level of a tree is a kernel to compile. Programs that take or give float32 keep their
    trees, since those decide how accurate its sums are.
    """
    from jax._src import compiler
    from jax._src.interpreters import mlir

    compile_and_load = compiler.backend_compile_and_load

    def without_trees(backend, module, devices, options, *rest):
        debug_options = options.executable_build_options.debug_options
        is_unoptimized = debug_options.xla_llvm_disable_expensive_passes
        signature = str(mlir.ir.SymbolTable(module.operation)["main"].type)
        is_float64 = "f64" in signature and "f32" not in signature
        if backend.platform == "cpu" and is_unoptimized and is_float64:
            debug_options.xla_disable_hlo_passes = "tree_reduction_rewriter"
        return compile_and_load(backend, module, devices, options, *rest)

    compiler.backend_compile_and_load = without_trees


def call_on_a_large_stack(function):
    """Calls a function from a frame so large that all deeper ones fit in the rest of its block.

    CPython keeps frames in blocks of 16 kB or more, and gives a block back to the system as soon as
    it is empty. A trace crosses the edge of a small block tens of thousands of times.
    """
    return function()


call_on_a_large_stack.__code__ = call_on_a_large_stack.__code__.replace(co_stacksize=2**17)
