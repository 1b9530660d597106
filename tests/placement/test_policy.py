import subprocess
import sys

import msgspec
import pytest

from coldfold_common.errors import UsageError
from coldfold_placement.charges import compute_max_gap_bytes, estimate_read_cost
from coldfold_placement.policy import PROVIDERS, make_policy
from coldfold_storage.policy import DAYS_PER_MONTH, GB, Policy

PRICES = """provider = "mine"
date = 2030-01-01
[[classes]]
name = "fast"
gb_month = 0.02
[[classes]]
name = "slow"
gb_month = 0.005
"""


@pytest.mark.parametrize("provider", [None, *PROVIDERS])
def test_policy_round_trips_through_json(provider):
    policy = make_policy(provider)
    assert msgspec.convert(msgspec.json.decode(msgspec.json.encode(policy)), Policy) == policy


def test_classes_are_ordered_and_labelled():
    policy = make_policy("AWS", classes="glacier_ir, standard")
    assert [policy.get_class_label(tier) for tier in (0, 1)] == ["STANDARD", "GLACIER_IR"]
    assert make_policy().get_class_label(0) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"provider": "ibm"}, "aws, gcp, azure"),
        ({"provider": "aws", "classes": "DEEP_ARCHIVE"}, "hours"),
        ({"provider": "aws", "classes": "Cold"}, "GLACIER_IR"),
        ({"classes": "STANDARD"}, "--provider"),
        ({"container_bytes": 1 << 40}, "256 MiB"),
        ({"gc_period_days": 0}, "--gc-period"),
        ({"gc_strategy": "never"}, "expiry"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(UsageError, match=message):
        make_policy(**settings)


def test_price_file_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "p").write_text(PRICES, "utf-8-sig", newline="\r\n")
    assert [storage_class.gb_month for storage_class in make_policy(prices_file=tmp_path / "p").classes] == [
        0.02,
        0.005,
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.005", "-1", r"classes\[1\].gb_month"),
        ("0.005", "nan", r"classes\[1\].gb_month"),
        ("0.005", "0,005", "line 8"),
        ("0.005", "0.5", "hottest first"),
        ("slow", "FAST", "same `name`"),
        ("gb_month = 0.02", "gb_mont = 0.02", "gb_mont"),
    ],
)
def test_invalid_price_file_error_names_field_or_line(tmp_path, old, new, message):
    (tmp_path / "p").write_text(PRICES.replace(old, new))
    with pytest.raises(UsageError, match=message):
        make_policy(prices_file=tmp_path / "p")


def test_charges_match_aws_prices():
    aws = make_policy("aws")
    assert estimate_read_cost(aws, 1, 1000, GB, egress=True) == pytest.approx(0.01 + 0.03 + 0.09)
    cold = aws.classes[1]
    assert cold.minimum_bytes * cold.gb_month / GB == pytest.approx(0.004 / 8192)
    assert GB * cold.byte_day * (cold.minimum_days - (90 - DAYS_PER_MONTH)) == pytest.approx(0.004)
    assert compute_max_gap_bytes(aws, 1, egress=False) == int(GB * 0.00001 / 0.03)
    assert compute_max_gap_bytes(aws, 0, egress=False) == aws.container_bytes


def test_charges_and_retention_do_not_import_numpy():
    code = (
        "import sys, coldfold_placement.charges, coldfold_placement.retention; sys.exit('numpy' in "
        "sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
