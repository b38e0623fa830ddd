"""Combines a client's network rules with the limit that the operator set."""

from typing import Annotated, Any

import pydantic

from agentenv.scenario.policy import NetworkPolicy
from agentenv.serving.e2b.errors import ApiError, create_unsupported_error
from agentenv.serving.e2b.messages import Message

_Entries = Annotated[list[str], pydantic.Field(max_length=1000)]
_UNSUPPORTED_KEYS = ("egressProxy", "rules", "dnsServers", "maskRequestHost", "httpsPorts")


class NetworkRules(Message):
    allow_out: _Entries | None = None
    deny_out: _Entries | None = None
    allow_internet_access: bool | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_keys(cls, data: Any) -> Any:
        for key in _UNSUPPORTED_KEYS:
            if isinstance(data, dict) and data.get(key):
                raise create_unsupported_error(f"the network option {key}")
        return data

    def resolve_options(self, limit: NetworkPolicy) -> dict[str, Any]:
        """Return a sandbox's network options.

        Internet access means all that `limit` allows, because SDKs request it by default. An entry
        of `allow_out` that `limit` does not allow is an error.
        """
        mode = "none" if self.allow_internet_access is False else "public"
        try:
            allowed = NetworkPolicy.from_options("none", self.allow_out or ())
            policy = NetworkPolicy.from_options(mode, self.allow_out or (), self.deny_out or ())
        except ValueError as error:
            raise ApiError(400, f"invalid allowOut or denyOut: {error}") from None
        if excess := allowed.list_excess(limit):
            raise ApiError(
                403,
                f"allowOut has {', '.join(excess):.1000}, which the server does not allow. Its "
                "operator can add --allow-domain or --network public",
            )
        if not policy.allows_public_hosts:
            return policy.to_options()
        rules = list(policy.rules)
        for rule in limit.rules:
            # An allowed entry would take precedence over these.
            denials = [denied for denied in policy.denied_rules if denied.may_overlap(rule)]
            if not denials:
                rules.append(rule)
            elif not (limit.allows_public_hosts or any(d.contains(rule) for d in denials)):
                raise ApiError(
                    400,
                    f"denyOut has {denials[0]}, which may overlap the server's entry {rule}. "
                    "Deny 0.0.0.0/0, and list the hosts to keep in allowOut",
                )
        return NetworkPolicy(
            limit.allows_public_hosts, tuple(rules), policy.denied_rules
        ).to_options()
