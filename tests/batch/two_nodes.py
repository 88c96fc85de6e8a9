"""A Ray cluster of two nodes, without the dashboard. It prints its address, and ends with stdin."""

import sys
from unittest import mock

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, object_store_memory=10**8, include_dashboard=False)
            print(cluster.address, flush=True)
            sys.stdin.read()
        finally:
            cluster.shutdown()
