"""The server against its own OpenAPI schema, with generated requests."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from tests.server.fake_run import NEW, SIGNED
from trainmon.core.requests import Requests

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture
def run(run):
    """Every request is done at once, so that no generated `wait` is sat out."""

    def finish_at_once():
        for intent in run.requests.intents():
            run.requests.finish(run.requests.start(intent, 7), path="/runs/7")
            run.obeyed.append(intent)

    run.requests, run.obeyed = Requests(finish_at_once), []
    return run


@pytest.fixture
def schema(server):
    # No invented headers: Hypothesis takes names from our source, such as "content-length", and
    # with a random value for that the request is not HTTP, which is all that the schema describes.
    config = schemathesis.Config.from_dict({"generation": {"allow-extra-parameters": False}})
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json", config=config)


def fuzz(schema, check):
    """Calls `check` with valid requests to each route, and with invalid ones where it has input."""
    for result in schema.get_all_operations():
        operation = result.ok()
        modes = GenerationMode if operation.query else [GenerationMode.POSITIVE]
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes])
        quick = settings(max_examples=20, suppress_health_check=list(HealthCheck))
        quick(given(case=cases)(check))()


@pytest.mark.slow
def test_every_answer_fits_the_schema_and_none_is_a_fault(run, schema, caplog):
    def check(case):
        case.call_and_validate(headers=SIGNED, checks=CHECKS)

    fuzz(schema, check)
    assert run.obeyed
    run.status = NEW
    schema["/status"]["GET"].Case().call_and_validate(checks=CHECKS)
    assert [record for record in caplog.records if record.name == "trainmon"] == []


@pytest.mark.slow
def test_nothing_changes_without_the_token(run, schema):
    def check(case):
        response = case.call_and_validate(checks=CHECKS)
        if case.method != "GET":
            assert response.status_code == 401
        assert run.obeyed == []

    fuzz(schema, check)
