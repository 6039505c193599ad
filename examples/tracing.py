"""OpenTelemetry spans for each turn and its activities. It needs `opentelemetry-sdk`.

$ PYTHONPATH=examples PERDURE_TEMPORAL_PLUGINS=tracing:plugin perdure worker
"""

from opentelemetry import trace
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from temporalio.contrib.opentelemetry import OpenTelemetryPlugin, create_tracer_provider

provider = create_tracer_provider()
provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))  # or your collector's exporter
trace.set_tracer_provider(provider)

plugin = OpenTelemetryPlugin(add_temporal_spans=True)
