#!/usr/bin/env bash
# Usage: with_soft_roce.sh COMMAND...
#
# For the guest of `scripts/test rdma`. Makes soft-RoCE devices, and runs the command on rxe0. That
# fails unless its data really travelled there.
set -euo pipefail

ip link set lo up
# rxe1 works too, but does not reach rxe0. The port of rxe2 is down.
for index in 0 1 2; do
  ip link add "roce$index" mtu 9000 type dummy
  ip address add "10.77.$index.1/24" dev "roce$index"
  ((index == 2)) || ip link set "roce$index" up
  rdma link add "rxe$index" type rxe netdev "roce$index"
done
chmod 600 /dev/infiniband/uverbs1
ulimit -l unlimited -n 4096

export NCCL_IB_HCA=rxe0 ALLFOLD_HEARTBEAT=30
# This GID is the IPv4 address. Soft-RoCE fills in no destination GID for UCX 1.13 to check.
export UCX_IB_GID_INDEX=1 UCX_UD_ETH_DGID_CHECK=n UCX_UD_VERBS_ETH_DGID_CHECK=n
# UCX's pools of buffers are large, and an emulator is slow to register them.
export UCX_IB_RX_QUEUE_LEN=256 UCX_IB_RX_BUFS_GROW=300 UCX_IB_TX_BUFS_GROW=64
"$@" 2>&1 | tee /run/output

packets=$(</sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts)
echo "rxe0 received $packets packets, and lo $(</sys/class/net/lo/statistics/rx_bytes) bytes"
((packets > 1000)) && ! grep -q 'travels over TCP' /run/output
