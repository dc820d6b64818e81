"""The keys of a scenario file, each declared explicitly. docs/scenarios.md explains them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from kuji.features.candidates import MAX_CANDIDATES
from kuji.features.schema import MAX_VECTOR_LENGTH
from kuji.spec import Cap, RewardType
from kuji.validation import Seed

MAX_ROUNDS = 10**10
MAX_RUNS = 10**6

Rate = Annotated[float, Meta(ge=0, le=1)]
Horizon = Annotated[int, Meta(ge=1, le=MAX_ROUNDS)]
RunCount = Annotated[int, Meta(ge=1, le=MAX_RUNS)]
Round = Annotated[int, Meta(ge=0, le=MAX_ROUNDS)]
MeanDelay = Annotated[float, Meta(ge=0, le=MAX_ROUNDS)]
Weight = Annotated[float, Meta(gt=0, le=1e100)]
Amount = Annotated[float, Meta(ge=-1e50, le=1e50)]
Deviation = Annotated[float, Meta(ge=0, le=100)]
AttributeValue = str | int | float | bool


class ArmSettings(Struct, forbid_unknown_fields=True):
    rate: Any = field(name="rate", default=None)  # a number, or one for each context
    amount: Amount | None = field(name="amount", default=None)
    attributes: dict[str, AttributeValue] = field(name="attributes", default_factory=dict)
    start: Round = field(name="start", default=0)
    end: Round = field(name="end", default=MAX_ROUNDS)
    cap: Cap | None = field(name="cap", default=None)
    reward_delay: MeanDelay | None = field(name="reward_delay", default=None)


class RateChange(Struct, forbid_unknown_fields=True):
    round: Round = field(name="round")
    rates: list[Any] | dict[str, Any] = field(name="rates")
    duration: Round = field(name="over", default=0)


class Seasonality(Struct, forbid_unknown_fields=True):
    amplitude: Rate = field(name="amplitude")
    period: Horizon = field(name="period")


class CandidateSettings(Struct, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=1, le=10**6)] = field(name="count")
    request_size: Annotated[int, Meta(ge=1, le=MAX_CANDIDATES)] = field(name="per_request", default=100)
    lifetime: Horizon | None = field(name="lifetime", default=None)
    rate: Annotated[float, Meta(gt=0, lt=1)] = field(name="rate", default=0.03)
    embedding_length: Annotated[int, Meta(ge=0, le=MAX_VECTOR_LENGTH)] = field(name="embedding", default=0)
    topic_count: Annotated[int, Meta(ge=1, le=1_000)] = field(name="topics", default=8)
    noise: Deviation = field(name="noise", default=1.0)
    taste_deviation: Deviation = field(name="taste", default=1.0)
    own_deviation: Deviation = field(name="own_effect", default=0.3)
    seed: Seed = field(name="seed", default=0)


class ScenarioSettings(Struct, forbid_unknown_fields=True):
    name: str = field(name="name", default="scenario")
    description: str = field(name="description", default="")
    horizon: Horizon = field(name="horizon", default=10_000)
    runs: RunCount = field(name="runs", default=200)
    policies: list[str] = field(name="policies", default_factory=list)
    delay: Round = field(name="delay", default=0)
    batch: Horizon = field(name="batch", default=1)
    window: Horizon | None = field(name="window", default=None)
    reward_delay: MeanDelay = field(name="reward_delay", default=0.0)
    reward: RewardType | None = field(name="reward", default=None)
    amount_spread: Annotated[float, Meta(ge=0, le=100)] = field(name="amount_spread", default=0.0)
    rates: list[Any] | None = field(name="rates", default=None)
    arms: dict[str, Any] = field(name="arms", default_factory=dict)
    attributes: dict[str, list[AttributeValue]] = field(name="attributes", default_factory=dict)
    context: dict[str, list[str] | dict[str, Any]] = field(name="context", default_factory=dict)
    sample_count: Annotated[int, Meta(ge=1, le=10**7)] | None = field(name="samples", default=None)
    arrival: Literal["random", "rotation", "shuffled"] = field(name="arrival", default="random")
    effects: dict[str, Any] = field(name="effects", default_factory=dict)
    changes: list[RateChange] = field(name="changes", default_factory=list)
    seasonality: Seasonality | None = field(name="swing", default=None)
    terms: list[str] | None = field(name="terms", default=None)
    terms_for: list[str] | None = field(name="terms_for", default=None)
    slots: Annotated[list[Rate], Meta(min_length=1, max_length=100)] = field(
        name="slots", default_factory=lambda: [1.0]
    )
    candidates: CandidateSettings | None = field(name="candidates", default=None)

    @property
    def has_rankings(self) -> bool:
        """Whether a round is more than one always-seen choice among declared arms."""
        return self.slots != [1.0] or self.candidates is not None
