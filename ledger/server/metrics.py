"""What Prometheus scrapes. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ledger.server.limits import Load


class RequestMetrics:
    def __init__(self, load: Load) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("nodeledger_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.seconds = Histogram("nodeledger_request_seconds", "Time to answer.", ["route"], registry=registry)
        self.spans = Counter("nodeledger_spans", "Spans added, repeated or rejected.", ["outcome"], registry=registry)
        self.events = Gauge("nodeledger_events", "Events in the log.", registry=registry)
        in_progress = Gauge("nodeledger_requests_in_progress", "Requests being answered.", registry=registry)
        in_progress.set_function(lambda: load.requests)
        held = Gauge("nodeledger_request_bytes_held", "Bytes of request bodies in memory.", registry=registry)
        held.set_function(lambda: load.held_bytes)
