"""What a worker measures of its own calls. The queue's figures come from the store."""

from prometheus_client import CollectorRegistry, Counter, Histogram

REGISTRY = CollectorRegistry()
_SECONDS = (0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 300, 1800)

model_seconds = Histogram("perdure_model_seconds", "Time of a model call.", buckets=_SECONDS, registry=REGISTRY)
model_retries = Counter("perdure_model_retries", "Model calls that failed and were retried.", registry=REGISTRY)
tokens = Counter("perdure_tokens", "Tokens, as providers report them.", ["kind"], registry=REGISTRY)
cost = Counter("perdure_cost_dollars", "What those tokens cost, where that is known.", registry=REGISTRY)
tool_seconds = Histogram(
    "perdure_tool_seconds", "Time of a tool call.", ["tool", "outcome"], buckets=_SECONDS, registry=REGISTRY
)
