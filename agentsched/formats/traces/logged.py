"""A per-request log as a trace: its arrivals and token counts. The service times are simulated anew."""

from agentsched.formats.request_log import RequestLog
from agentsched.formats.traces.single_calls import trace_of_calls
from agentsched.scenario.demand import LlmDemand, Trace


def read(log: RequestLog) -> Trace:
    calls = [LlmDemand(request.input_tokens, request.output_tokens) for request in log.requests]
    return trace_of_calls("request-log", [request.arrival_s for request in log.requests], calls, log.notes)
