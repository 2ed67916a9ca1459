"""Each alert fires on its fault, and none on a healthy worker, by Prometheus's own evaluation."""

import json
import re
import subprocess

import pytest

from tests.support.servers import ROOT

RULES = ROOT / "deploy/alerts.yml"
OK = 'rankstream_requests_total{status="ok"}'
HEALTHY = {
    "rankstream_ready": "1x100",
    OK: "0+6000x100",
    'rankstream_request_seconds_bucket{le="0.01"}': "0+6000x100",
    'rankstream_request_seconds_bucket{le="1"}': "0+6000x100",
    'rankstream_request_seconds_bucket{le="+Inf"}': "0+6000x100",
    "rankstream_lag": "150x100",
    'rankstream_drift{algorithm="a",feature="f"}': "0.1x100",
    "rankstream_refusals_total": "1x100",
    'rankstream_live_current{kind="table",name="t"}': "1x100",
    'rankstream_live_staleness_seconds{kind="table",name="t"}': "1x100",
    'rankstream_counter_events_total{name="c",fate="counted"}': "0+1000x100",
    'rankstream_counter_events_total{name="c",fate="no_key"}': "0+10x100",
    'rankstream_counter_events_total{name="c",fate="unknown_request"}': "0+300x100",
    'rankstream_counter_events_total{name="c",fate="found_later"}': "0+300x100",
    'up{job="another",instance="b"}': "0x100",
    "rankstream_package_age_seconds": "0+60x100",
    'rankstream_actions_total{algorithm="a"}': "0+1000x100",
    'rankstream_missing_values_total{algorithm="a",feature="f"}': "0+500x100",
}
FAULTS = {
    "": {},
    "NoWorker WorkerNotReady": {"rankstream_ready": "0x100"},
    "WorkerNotReady": {
        'up{job="pods",instance="a"}': "1x10 0x90",
        'rankstream_ready{job="pods",instance="a"}': "1x10 stale",
    },
    "Degraded": {'rankstream_requests_total{status="degraded",cause="timeout"}': "0+100x100"},
    "InvalidRequests": {'rankstream_requests_total{status="error"}': "0+100x100"},
    "Slow": {'rankstream_request_seconds_bucket{le="0.01"}': "0+5000x100"},
    "Backlog": {"rankstream_lag": "0+100x100"},
    "Overloaded": {'rankstream_http_requests_total{fate="shed"}': "0+100x100"},
    "Unrecorded": {'rankstream_http_requests_total{fate="unrecorded"}': "0x95 1x5"},
    "StateTrouble": {"rankstream_state_trouble": "1x100"},
    "LiveDataBehind": {'rankstream_live_staleness_seconds{kind="table",name="t"}': "1x95 20x5"},
    "FeedbackUncounted": {'rankstream_counter_events_total{name="c",fate="no_key"}': "0+100x100"},
    "RowsRejected": {'rankstream_table_rejected_keys{name="t"}': "1x100"},
    "KeysScattered": {'rankstream_table_scattered_keys{name="t"}': "1x100"},
    "CounterGap": {'rankstream_counter_gap{name="c"}': "1x100"},
    "CounterUnsaved": {'rankstream_counter_unsaved{name="c"}': "1x100"},
    "Drift": {'rankstream_drift{algorithm="a",feature="f"}': "0.1x80 0.2x20"},
    "SchemaUnavailable": {"rankstream_awaiting_schema": "0x95 1x5"},
    "PackageRefused": {"rankstream_refusals_total": "0x95 1x5"},
    "PackageStale": {"rankstream_package_age_seconds": "200000x100"},
    "FeatureMissing": {'rankstream_missing_values_total{algorithm="a",feature="f"}': "0+500x70 36000+1000x30"},
}


def test_the_configuration_is_valid_and_every_alert_is_tested_and_explained(promtool):
    subprocess.run([promtool, "check", "config", ROOT / "deploy/prometheus.yml"], check=True)
    alerts = set(re.findall(r"alert: Rankstream(\w+)", RULES.read_text()))
    assert alerts == set(" ".join(FAULTS).split())
    assert alerts <= set(re.findall(r"`(\w+)`", (ROOT / "docs/operations.md").read_text()))


@pytest.mark.parametrize("alerts", FAULTS)
def test_alerts(promtool, alerts, tmp_path):
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "100m",
        "exp_samples": [{"labels": f'{{alertname="Rankstream{name}"}}', "value": 1} for name in alerts.split()],
    }
    series = [{"series": name, "values": values} for name, values in (HEALTHY | FAULTS[alerts]).items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    subprocess.run([promtool, "test", "rules", tmp_path / "case.yml"], check=True)
