"""The compilation pipeline: each entry point is linked with its callees, and then optimised once."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import ir
from numba.core import codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from kuji.engine.jit.decorators import unregistered_functions

# Engine code never allocates, so it needs no reference counting.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def set_alias_scope(instruction: Any, scope: str) -> Any:
    """Tell LLVM that a load or store can alias only the accesses that have the same `scope`."""
    instruction.set_metadata("tbaa", _create_access_tag(instruction.module, scope))
    return instruction


@functools.lru_cache(maxsize=256)
def _create_access_tag(module: Any, scope: str) -> Any:
    offset = ir.IntType(64)(0)
    node = module.add_metadata([scope, module.add_metadata(["kuji"]), offset])
    return module.add_metadata([node, node, offset])


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, module: Any) -> None:
        """Separate arrays from a state's scalars, which can then stay in registers across array writes."""
        for function in module.functions:
            for instruction in (each for block in function.blocks for each in block.instructions):
                if isinstance(instruction, ir.LoadInstr | ir.StoreInstr) and not instruction.metadata:
                    set_alias_scope(instruction, "arrays")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _CalleeLibrary(_Library):
    """Code that only compiled code calls. Numba would optimise and emit it again at each call depth."""

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda name, environment: None)


class _EntryPointLibrary(_Library):
    """Code that Python calls. It links in all its callees, and is optimised as one module."""

    _linking_libraries: list[Any]

    def finalize(self) -> None:
        module, libraries = self._final_module, list(dict.fromkeys(self._linking_libraries))
        exported = {function.name for function in module.functions if not function.is_declaration}
        callee_modules = []
        for library in libraries:  # a breadth-first search: the loop appends to this list
            if isinstance(library, _CalleeLibrary):
                callee_modules.append(library._final_module.clone())
                libraries += [
                    each for each in dict.fromkeys(library._linking_libraries) if each not in libraries
                ]
        if callee_modules:
            module.link_in(_link_modules(callee_modules))
        for function in module.functions:
            if not function.is_declaration and function.name not in exported:
                function.linkage = "internal"
                if b"alwaysinline" not in b" ".join(function.attributes) and "kuji" in function.name:
                    function.add_function_attribute("noinline")
        self._linking_libraries = [each for each in libraries if not isinstance(each, _CalleeLibrary)]
        super().finalize()

    def _optimize_final_module(self) -> None:
        """Skip Numba's second pass, which only serves reference counting."""
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


def _link_modules(modules: list[Any]) -> Any:
    """Link in a binary tree, because each step takes time in proportion to its destination."""
    if len(modules) == 1:
        return modules[0]
    destination = _link_modules(modules[: len(modules) // 2])
    destination.link_in(_link_modules(modules[len(modules) // 2 :]))
    return destination


def _create_pipeline(library_class: type) -> type:
    class Pipeline(compiler.Compiler):  # type: ignore[misc]
        def compile_extra(self, function: Any) -> Any:
            self.state.library = library_class(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            return super().compile_extra(function)

    return Pipeline


_CALLEE_OPTIONS = _OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": _create_pipeline(_CalleeLibrary)}


def create_method_dispatcher(method: Callable[..., Any]) -> Any:
    """Return Numba's dispatcher for a method that compiled code calls."""
    is_inlined = not getattr(method, "noinline", False)
    return numba.njit(method, **_CALLEE_OPTIONS, fastmath=False, forceinline=is_inlined)


def compile_entry_point(method: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    """Return Numba's `CompileResult` for a method that Python calls."""
    with global_compiler_lock:
        while unregistered_functions:
            function, flags = unregistered_functions.pop()
            register_jitable(**_CALLEE_OPTIONS, fastmath=flags or False, forceinline=True)(function)
    pipeline = _create_pipeline(_EntryPointLibrary)
    dispatcher = numba.njit(method, **_OPTIONS, fastmath=False, pipeline_class=pipeline)
    dispatcher.compile(signature)
    return dispatcher.overloads[signature]
