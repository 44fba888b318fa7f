"""The public interface as lines of text, one for each thing that a user may rely on."""

import dataclasses
import importlib
import inspect
import io
import re
import sys
import typing
from contextlib import redirect_stdout, suppress
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

import trainmon
from tests.support import ROOT
from trainmon.cli.main import main

SPECIAL_METHODS = ("__init__", "__enter__", "__exit__", "__bool__")
# Labels whose values are the run's own. The values of the others are trainmon's words.
FREE_LABELS = {"run", "run_id", "host", "job_id", "version", "name", "rank"}


def python():
    for name in trainmon.__all__:
        yield f"trainmon.{name}"
        value = getattr(trainmon, name)
        if inspect.isfunction(value):
            yield from _parameters(name, value)
        elif inspect.isclass(value):
            yield from _members(name, value)
    yield from _fields("Status", trainmon.Status)
    yield from _parameters("Due", trainmon.Due)
    if hasattr(trainmon.Checkpoints("."), "folder"):
        yield "Checkpoints.folder"


def callbacks():
    for framework in ("lightning", "transformers"):
        callback = importlib.import_module(f"trainmon.integrations.{framework}").TrainmonCallback
        yield from _parameters(f"{framework}.TrainmonCallback", callback.__init__)
        if hasattr(callback, "recorder"):
            yield f"{framework}.TrainmonCallback.recorder"


def routes():
    with (
        trainmon.Recorder("interface", port=0) as rec,
        httpx.Client(base_url=rec.url, timeout=60, trust_env=False) as client,
    ):
        yield f"GET / {client.get('/').status_code}"
        schema = client.get("/openapi.json").json()
    known = schema["components"]["schemas"]
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            for each in operation.get("parameters", ()):
                default = each["schema"].get("default", "required")
                yield f"{route} {each['in']} {each['name']}={default}"
            for kind, body in operation.get("requestBody", {}).get("content", {}).items():
                yield from _properties(f"{route} takes {kind} ", body["schema"], known)
            for code, response in operation["responses"].items():
                yield f"{route} {code}"
                for kind, body in response.get("content", {}).items() if code == "200" else ():
                    yield from _properties(f"{route} gives {kind} ", body["schema"], known)


def commands():
    names = re.findall(r"^  (\w+) ", _help().partition("Options:")[2], re.MULTILINE)
    for words in [[], *([name] for name in names)]:
        command, text = " ".join(["trainmon", *words]), _help(*words)
        yield command
        for spellings in re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", text, re.MULTILINE):
            yield from (f"{command} {flag}" for flag in re.findall(r"-[\w-]+", spellings))
        if "[RUN]" in text.splitlines()[0]:
            yield f"{command} [RUN]"


def metrics():
    """From the scrape in which everything is known. test_metrics.py keeps that one true."""
    scrape = (ROOT / "tests/server/golden.prom").read_text()
    for family in text_string_to_metric_families(scrape):
        for sample in family.samples:
            labels = [k if k in FREE_LABELS else f"{k}={v}" for k, v in sample.labels.items()]
            yield f"{family.type} {sample.name}{{{','.join(sorted(labels))}}}"


PARTS = {part.__name__: part for part in (python, callbacks, routes, commands, metrics)}


def _members(owner, kind):
    is_record = dataclasses.is_dataclass(kind)
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_") or (name in SPECIAL_METHODS and inspect.isfunction(member)):
            yield f"{owner}.{name}"
            if inspect.isfunction(member) and name != "__exit__" and not is_record:
                yield from _parameters(f"{owner}.{name}", member)


def _parameters(owner, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters):
        default = "" if each.default is each.empty else repr(each.default)
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{owner} takes {each.name} at {position}"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{owner} takes {each.name}={default}"
        if each.kind is each.VAR_KEYWORD:
            yield f"{owner} takes any keyword"
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{owner} needs only ({', '.join(required)})"


def _fields(path, kind):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield f"{path}.{field.name}"
            yield from _fields(f"{path}.{field.name}", hints[field.name])
    elif typing.get_origin(kind) is typing.Literal:
        yield from (f"{path} may be {value}" for value in typing.get_args(kind))
    else:
        for part in typing.get_args(kind):
            yield from _fields(path, part)


def _properties(path, schema, known):
    if "$ref" in schema:
        schema = known[schema["$ref"].rpartition("/")[2]]
    yield path.strip()
    for value in schema.get("enum") or ([schema["const"]] if "const" in schema else ()):
        yield f"{path} may be {value}"
    for name, part in schema.get("properties", {}).items():
        yield from _properties(f"{path}.{name}", part, known)
    for part in [*schema.get("anyOf", ()), *schema.get("allOf", ()), schema.get("items")]:
        if part:
            yield from _properties(path, part, known)


def _help(*words):
    with (
        mock.patch.multiple(sys, argv=["trainmon", *words, "--help"], excepthook=sys.excepthook),
        redirect_stdout(io.StringIO()) as text,
        suppress(SystemExit),
    ):
        main()
    return text.getvalue()
