"""A rule and a model that delegate to Python, so that a user's own policy runs in the simulation loop.

Each `*_callback` field is the address of a C function, as `call_function_pointer` takes it.
"""

from kuji.arrays import Floats
from kuji.engine.jit import call_function_pointer
from kuji.engine.models.model import Model
from kuji.engine.rules.rule import DecisionState, Rule


class CallbackModel(Model):
    context_callback: int
    learn_callback: int

    def set_context(self, context: Floats) -> None:
        call_function_pointer(self.context_callback, int(context[0]), 0.0)

    def add_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        call_function_pointer(self.learn_callback, arm, total)


class CallbackRule(Rule[object]):
    start_callback: int
    choose_callback: int
    has_started: bool = False

    def sample_eligible_index(self, state: DecisionState[object]) -> int:
        if not self.has_started:
            self.has_started = True
            call_function_pointer(self.start_callback, state.rng.sample_bits(), 0.0)
        return call_function_pointer(self.choose_callback, state.arms.version, 0.0)
