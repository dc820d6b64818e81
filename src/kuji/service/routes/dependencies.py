"""What Litestar injects into handlers, by parameter name."""

from litestar.di import NamedDependency, Provide

from kuji.service.health import HealthCheck
from kuji.service.registry import ExperimentRegistry
from kuji.service.state import ServiceState

InjectedRegistry = NamedDependency[ExperimentRegistry]
InjectedHealthCheck = NamedDependency[HealthCheck]


def build_dependencies(state: ServiceState) -> dict[str, Provide]:
    return {
        "registry": Provide(lambda: state.registry, sync_to_thread=False),
        "health_check": Provide(lambda: state.health_check, sync_to_thread=False),
    }
