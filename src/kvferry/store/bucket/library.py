"""Importing obstore so that it also works in a forked child.

obstore keeps one Tokio runtime in a static variable of its extension module. A fork copies the
runtime but not its threads, so the child's requests would block forever, and so would their
timeouts. The child therefore loads a second copy of the extension, which has its own statics.
"""

import functools
import importlib
import importlib.util
import os
import shutil
import sys
import threading
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

from kvferry.errors import LimitError, SettingsError
from kvferry.memory.arena import new_memory_file

_PACKAGE = "obstore"
_EXTENSION = "obstore._obstore"
# In proc_pid_stat(5), `flags` is the seventh field after the command's name.
_FLAGS_FIELD_INDEX = 6
_PF_FORKNOEXEC = 0x40

# By process id, so that a child never inherits a held lock.
_import_locks: dict[int, threading.Lock] = {}


def import_obstore() -> ModuleType:
    """Return an obstore package whose runtime has its threads in this process.

    Raises:
        SettingsError: obstore is not installed, or a forked child cannot load its copy.
    """
    pid = os.getpid()
    with _import_locks.setdefault(pid, threading.Lock()):
        return _import_in_child(pid) if _is_forked_child() else _import_package()


def _import_package() -> ModuleType:
    try:
        return importlib.import_module(_PACKAGE)
    except ModuleNotFoundError:
        raise SettingsError(
            "A bucket needs the package obstore. Install kvferry with the extra `cluster`."
        ) from None


@functools.cache
def _import_in_child(pid: int) -> ModuleType:
    extension = sys.modules.get(_EXTENSION)
    if extension is None:
        return _import_package()
    try:
        return _import_copy(Path(str(extension.__file__)))
    except (ImportError, LimitError, OSError) as error:
        raise SettingsError(
            f"Process {pid} was forked after obstore was imported, and cannot load its own copy: "
            f'{error}. Use the "spawn" start method, or connect to `kvferry serve`.'
        ) from None


def _is_forked_child() -> bool:
    """Return whether this process was forked and has not called exec since.

    A fork handler could not tell, as the fork may precede this module's import.
    """
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    return bool(int(fields[_FLAGS_FIELD_INDEX]) & _PF_FORKNOEXEC)


class _ExtensionFinder:
    """An import hook that resolves obstore's extension module to the file at `path`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _EXTENSION:
            return None
        loader = ExtensionFileLoader(name, self._path)
        return importlib.util.spec_from_file_location(name, self._path, loader=loader)


def _import_copy(extension_path: Path) -> ModuleType:
    """Import the package with a copy of `extension_path`, and leave `sys.modules` unchanged."""
    # It is never closed: the dynamic loader identifies a library by its path, so a descendant
    # that reused this number would get this process's copy.
    descriptor = new_memory_file()
    copy_path = f"/proc/self/fd/{descriptor}"
    finder = _ExtensionFinder(copy_path)
    inherited_modules = _pop_package_modules()
    sys.meta_path.insert(0, finder)
    try:
        shutil.copyfile(extension_path, copy_path)
        return importlib.import_module(_PACKAGE)
    except BaseException:
        os.close(descriptor)
        raise
    finally:
        sys.meta_path.remove(finder)
        _pop_package_modules()
        sys.modules.update(inherited_modules)


def _pop_package_modules() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == _PACKAGE]
    return {name: sys.modules.pop(name) for name in names}
