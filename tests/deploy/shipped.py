"""Reads the shipped files, and fills in a dashboard's variables as Grafana does."""

import json
import re

import yaml

from tests.support import ROOT

DEPLOY = ROOT / "deploy"
BOARDS = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("grafana/dashboards/*")}


def read_yaml(path):
    return yaml.safe_load((ROOT / path).read_text())


[_GROUP] = read_yaml("deploy/alerts.yml")["groups"]
RULES = _GROUP["rules"]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}

JOB, _ = yaml.safe_load_all((DEPLOY / "kubernetes/job.yaml").read_text())
POD = JOB["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]


def panels(board):
    return [panel for panel in BOARDS[board]["panels"] if panel["type"] != "row"]


def targets(board):
    """Each query of each panel, by the panel's title and the query's letter."""
    return {(p["title"], t["refId"]): t for p in panels(board) for t in p["targets"]}


def annotations(board):
    return {each["name"]: each for each in BOARDS[board]["annotations"].get("list", [])}


def variables(board):
    found = BOARDS[board]["templating"]["list"]
    return {each["name"]: each for each in found if each["type"] == "query"}


def expressions(board):
    return [each["expr"] for each in (*targets(board).values(), *annotations(board).values())]


def answers(prometheus, run, moment):
    """What each query of the dashboards gives for one run, without the run's name."""

    def answer(expression):
        found = prometheus.api("query", query=interpolate(expression, run), time=moment)
        # A countdown's end is reckoned from the moment of the sample.
        is_timed = "timestamp(" in expression
        return sorted(
            (sorted((each["metric"] | {"run": ""}).items()), is_timed or each["value"][1])
            for each in found["result"]
        )

    return {query: answer(query) for board in BOARDS for query in expressions(board)}


def interpolate(expression, run):
    values = {"run": run, "scalar": ".+", "__range": "1h", "__rate_interval": "20s"}
    return re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], expression)
