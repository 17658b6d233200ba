import importlib

from llvmlite.binding import ffi


def test_the_compilers_library_answers_vars_with_a_dictionary():
    # A vLLM engine on CPU asks this of every global in every module, and fails on anything else.
    importlib.import_module("kvferry.native.jit")
    assert isinstance(vars(ffi.lib), dict)
