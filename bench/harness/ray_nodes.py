"""Starts two Ray nodes, runs the cluster trials and prints their metrics as JSON.

It must run in a loopback-only network namespace.
"""

import json
import socket
import sys

from bench.harness.envs import ImageEnv, NestedSpaceEnv, get_env_id
from bench.harness.runner import STEP_RATE, BenchmarkRunner, Implementation

_ENV_COUNT = 256
_ACTOR_COUNT = 64  # An actor uses about 100 MiB.


def main() -> None:
    from ray.cluster_utils import Cluster

    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray listens on every address, so this requires a loopback-only network namespace")
    runner, cluster = BenchmarkRunner(**json.loads(sys.argv[1])), Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=256 << 20)

    def configure_remote(env_count: int) -> Implementation:
        return runner.configure_agentenv(env_count, cluster=cluster.address)

    def compare_with_local(env_id: str, env_count: int) -> list[float]:
        return runner.run_paired(
            env_id, configure_remote(env_count), runner.configure_agentenv(env_count)
        )

    rates = compare_with_local("CartPole-v1", _ENV_COUNT)
    actors = Implementation("one actor per env", _ACTOR_COUNT, [{"address": cluster.address}])
    actor_runner = BenchmarkRunner(runner.backend, rounds=1, seconds=5)
    actor_results = actor_runner.run("CartPole-v1", configure_remote(_ACTOR_COUNT), actors)
    rates += [metrics[STEP_RATE] for metrics in actor_results]
    scaling_metrics = runner.run(
        "CartPole-v1", configure_remote(_ENV_COUNT), configure_remote(4 * _ENV_COUNT)
    )
    payload_rates = {
        f"{env_class.__name__} x {env_count}": compare_with_local(get_env_id(env_class), env_count)
        for env_class, env_count in ((ImageEnv, 8), (NestedSpaceEnv, 64))
    }
    results = {
        "env_count": _ENV_COUNT,
        "actor_count": _ACTOR_COUNT,
        "rates": rates,
        "scaling_metrics": scaling_metrics,
        "payload_rates": payload_rates,
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
