"""`compile_policies`: filling the compile cache ahead of use."""

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

from kuji.bandit.runtime import BanditRuntime
from kuji.engine.jit import compile_methods
from kuji.errors import KujiError
from kuji.policies import Policy, parse_policy
from kuji.spec import Spec

_ARM_CHOICES = (["a", "b"], None)  # declared arms, and candidates


def compile_policies(*policies: str | Policy) -> None:
    """Compile live decisions for this machine, so that no later process starts in the interpreter.

    It covers binary rewards and amounts, any context, and declared arms and candidates. It returns at once if
    the compile cache has all of that.

    Args:
        policies: Each a `Policy` or its text form. By default, "auto". Settings make no difference.

    Raises:
        KujiError: A policy is invalid.
    """
    methods: list[Callable[..., Any]] = []
    for policy, reward, arms in itertools.product(
        list(map(parse_policy, policies or ["auto"])), ("binary", "amount"), _ARM_CHOICES
    ):
        with contextlib.suppress(KujiError):  # the policy does not support this reward, or candidates
            runtime = BanditRuntime(Spec.create(arms, reward=reward, policy=policy), is_long_lived=False)
            methods += runtime.list_compiled_methods()
    compile_methods(methods, parallel=(os.process_cpu_count() or 1) > 1)
