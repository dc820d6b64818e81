"""A fork waits until no bandit is in use. Then each unseeded bandit in the child gets a new random stream."""

import os
import threading
import weakref

from kuji.bandit.runtime import BanditRuntime

_registered = weakref.WeakKeyDictionary[BanditRuntime, tuple[threading.RLock, bool]]()
_registry_lock = threading.Lock()
_locked: dict[BanditRuntime, tuple[threading.RLock, bool]] = {}


def register_runtime(runtime: BanditRuntime, lock: threading.RLock, is_seeded: bool) -> None:
    with _registry_lock:
        _registered[runtime] = lock, is_seeded


def _acquire_locks() -> None:
    _registry_lock.acquire()
    _locked.update(_registered.items())
    for lock, _ in _locked.values():
        lock.acquire()


def _release_locks(*, in_child: bool) -> None:
    for runtime, (lock, is_seeded) in _locked.items():
        if in_child and not is_seeded:
            runtime.set_seed(None)
        lock.release()
    _locked.clear()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_locks,
        after_in_parent=lambda: _release_locks(in_child=False),
        after_in_child=lambda: _release_locks(in_child=True),
    )
