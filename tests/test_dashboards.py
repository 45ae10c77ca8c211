"""The alert rules and the Grafana dashboard in monitoring/, against Prometheus and a real target."""

import contextlib
import json
import re
import subprocess

import pytest
from harness import ROOT, Target, call, export, malloc, s3_service
from harness.cluster import membership, shard
from harness.etcd import Etcd
from harness.gusli import Client, config_line
from harness.monitoring import METRICS, metric
from harness.prometheus import MONITORING, PROGRAMS, Prometheus
from harness.target import MIB
from harness.tokens import HEADER, SharedWindow, request

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
# The labels that an expression groups or joins by.
GROUPING = re.compile(r"\b(?:by|without|on|ignoring) *\(([^)]*)\)")
# A name that is no function's, with its matchers. The look-behind keeps the units of durations out.
SELECTOR = re.compile(r"(?<![\w.])([a-z_]\w*)\b(?! *\()(?:\{([^}]*)\})?")
OPERATORS = {"and", "or", "unless"}


def make_traffic(target, window):
    """Gives each metric something to count."""

    def status(*arguments, **options):
        return request(target.address, *arguments, **options).status

    for path in ("/cache/key", "/limited/key"):
        assert status("PUT", path, body=bytes(1000)) == 200
        assert status("HEAD", path) == 200
        for headers in (window.token(), window.token(0, 999), {HEADER: "new"}):
            status("GET", path, headers)
        assert status("GET", f"{path}-missing") == 404
    with Client(config_line(target.gusli_socket)) as client:
        client.round_trip()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """A Prometheus that has seen a target's counters grow. The target is in a cluster, so it has every metric."""
    folder = tmp_path_factory.mktemp("scraped")
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(contextlib.closing(Etcd(folder)))
        entries = [
            *(malloc("Store"), malloc("Ram"), export("Ram"), *membership(etcd), shard("a", "Store"), METRICS),
            call("s3_add_shm_listener", socket="s3.sock"),
            call("s3_set_bucket", bucket="cache", owner="main", cache=True),
            call("s3_set_bucket", bucket="limited", owner="main", quota_bytes=MIB),
        ]
        target = Target(folder, entries).start()
        stack.callback(target.stop)
        server = stack.enter_context(contextlib.closing(Prometheus(target)))
        window = SharedWindow(target.folder / "s3.sock", MIB)
        for rounds in (1, 2):
            make_traffic(target, window)
            server.wait_for(f'kantele_gusli_operations_total{{operation="read"}} == {rounds}')
        yield server


def unknown_names(prometheus, expression, labels_in_use=()):
    """The metrics, labels and values in an expression that no real series has."""
    wanted_labels = set(labels_in_use)
    for names in GROUPING.findall(expression):
        wanted_labels.update(re.findall(r"\w+", names))

    unknown = []
    for name, matchers in SELECTOR.findall(GROUPING.sub("", expression)):
        if name in OPERATORS:
            continue
        series = prometheus.query(name)
        if not series:
            unknown.append(name)
        wanted_labels.difference_update(*series)
        # A value that is excluded must be a real one too.
        for label, values in re.findall(r'(\w+)[=!~]+"([^"]*)"', matchers):
            real_values = {labels.get(label) for labels in series}
            unknown += [f"{label}={value}" for value in values.split("|") if value not in real_values]
    return unknown + sorted(wanted_labels)


@pytest.mark.parametrize(
    "arguments", ["check config prometheus.yml", "check rules --lint-fatal alerts.yml", "test rules alerts_test.yml"]
)
def test_promtool(arguments):
    subprocess.run([PROGRAMS / "promtool", *arguments.split()], cwd=MONITORING, check=True)


def test_each_alert_uses_real_series_and_is_explained_and_tested(prometheus):
    unit_tests = (MONITORING / "alerts_test.yml").read_text()
    manual = (ROOT / "docs/monitoring.md").read_text()
    rules = prometheus.rules()
    assert len(rules) == (MONITORING / "alerts.yml").read_text().count("- alert:") > 10
    for rule in rules:
        texts = rule["annotations"]["summary"] + rule["annotations"]["description"]
        assert unknown_names(prometheus, rule["query"], re.findall(r"\$labels\.(\w+)", texts)) == [], rule["name"]
        assert rule["state"] != "firing"
        assert f'alertname="{rule["name"]}"' in unit_tests
        assert f"| `{rule['name']}` | {rule['labels']['severity']} |" in manual
        for page in re.findall(r"docs/[\w-]+\.md", texts):
            assert (ROOT / page).exists()


def test_each_query_of_the_dashboard_draws_something(prometheus):
    variables = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variables["instance"]["query"]).groups()
    assert [labels[label] for labels in prometheus.query(name)] == [prometheus.instance]
    assert len(PANELS) > 20
    for panel in PANELS:
        assert panel["datasource"]["uid"] == "${datasource}"
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["targets"]
        for query in panel["targets"]:
            assert query["expr"].count("kantele_") == query["expr"].count('instance="$instance"')
            expression = query["expr"].replace("$instance", prometheus.instance).replace("$__rate_interval", "5m")
            assert unknown_names(prometheus, expression) == []
            lines = prometheus.query(expression)
            assert lines, expression
            # The legend must tell the lines apart, by labels that they have.
            legend_labels = re.findall(r"\{\{(\w+)\}\}", query.get("legendFormat", ""))
            legends = {tuple(line[label] for label in legend_labels) for line in lines}
            assert len(legends) == len(lines), expression


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("kantele_healthy == 0 unless kantel_store_full", ["kantel_store_full"]),
        ('rate(kantele_s3_errors_total{side!="sever"}[5m]) > 1e-3', ["side=sever"]),
        ('kantele_s3_requests_total{operation=~"GetObject|Head"}', ["operation=Head"]),
        ("sum without (opration) (kantele_s3_requests_total)", ["opration"]),
    ],
)
def test_a_misspelt_name_is_found(prometheus, expression, expected):
    assert unknown_names(prometheus, expression) == expected


def test_the_health_metric_tells_a_lost_store_from_a_target_that_needs_none(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"), METRICS)
    assert metric(target, "healthy") == 1
    target.rpc("s3_close_store")
    assert metric(target, "healthy") == 0
    assert metric(launch(METRICS, name="blocks-only"), "healthy") == 1
