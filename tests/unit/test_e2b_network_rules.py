"""How an E2B client's network rules combine with the operator's limit. Nothing connects."""

import pytest

pytest.importorskip("starlette")

from agentenv.scenario.policy import NetworkPolicy
from agentenv.serving.e2b.errors import ApiError
from agentenv.serving.e2b.network_rules import NetworkRules

pytestmark = pytest.mark.harnesses

PUBLIC = NetworkPolicy.from_options("public", [])
ALLOWLIST = NetworkPolicy.from_options("none", ["*.example.com", "10.0.0.5"])


@pytest.mark.parametrize(
    ("limit", "rules", "expected"),
    [
        (NetworkPolicy(), {"allow_internet_access": True}, ("none", [], [])),
        (ALLOWLIST, {}, ("none", ["*.example.com", "10.0.0.5"], [])),
        (ALLOWLIST, {"allow_internet_access": False}, ("none", [], [])),
        (
            ALLOWLIST,
            {"allowOut": ["a.example.com"], "denyOut": ["0.0.0.0/0"]},
            ("none", ["a.example.com"], []),
        ),
        (PUBLIC, {"denyOut": ["192.0.2.0/24"]}, ("public", [], ["192.0.2.0/24"])),
    ],
)
def test_rules_within_the_limit_are_applied(limit, rules, expected):
    options = NetworkRules.model_validate(rules).resolve_options(limit)
    assert NetworkPolicy.from_options(**options) == NetworkPolicy.from_options(*expected)


@pytest.mark.parametrize(
    ("limit", "rules", "status"),
    [
        (PUBLIC, {"allowOut": ["localhost"]}, 403),
        (PUBLIC, {"allowOut": ["10.0.0.0/8"]}, 403),
        (ALLOWLIST, {"allowOut": ["0.0.0.0/0"]}, 403),
        (ALLOWLIST, {"allowOut": ["example.org"]}, 403),
        (ALLOWLIST, {"denyOut": ["192.0.2.1"]}, 400),
        (PUBLIC, {"allowOut": ["not a host"]}, 400),
    ],
)
def test_rules_beyond_the_limit_are_refused(limit, rules, status):
    with pytest.raises(ApiError) as error:
        NetworkRules.model_validate(rules).resolve_options(limit)
    assert error.value.status == status
