"""Reads the Prometheus endpoint and the records of a run directory."""

import re
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from agentenv.metrics import records


def scrape_metrics(caplog):
    """Return the response of the endpoint whose URL was logged last."""
    url = re.findall(r"metrics are at (\S+)", caplog.text)[-1]
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()


def sum_metric(text, name, **labels):
    """Return the sum of the samples in `text` that have `name` and all of `labels`."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def read_records(run_directory, stream_name):
    """Return the records of one stream, from every engine that used `run_directory`."""
    return [
        record
        for engine_directory in records.read_engine_descriptions(run_directory)
        for record in records.read_stream(engine_directory, stream_name)
    ]
