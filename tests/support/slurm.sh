#!/usr/bin/env bash
# Usage: slurm.sh COMMAND... Runs it beside a real SLURM, with the nodes a and b, in the current folder.
# The daemons live in namespaces of their own: they see only loopback, and end with the command.
set -euo pipefail
[ $$ = 1 ] || exec unshare --net --pid --mount --uts --fork --kill-child --mount-proc bash "$0" "$@"

mount -t tmpfs -o mode=755 slurm /run
cd /run
hostname cluster
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # without a second address, SLURM's name lookups find nothing
echo "127.0.0.1 localhost cluster a b" > hosts
mount --bind hosts /etc/hosts
mkdir state a b
(umask 077 && head --bytes=128 /dev/urandom > key)
munged --force --key-file=/run/key --socket=/run/munge --pid-file=/run/munge.pid \
    --seed-file=/run/seed --log-file=/run/munge.log

# A job that is requeued waits for its credential to expire.
export SLURM_CONF=/run/slurm.conf
printf '%s\n' > $SLURM_CONF \
    ClusterName=tests "SlurmctldHost=cluster(127.0.0.1)" SlurmUser=root \
    AuthInfo=socket=/run/munge,cred_expire=10 StateSaveLocation=/run/state SlurmdSpoolDir=/run/%n \
    SlurmctldPidFile=/run/controller.pid SlurmdPidFile=/run/%n.pid \
    ProctrackType=proctrack/linuxproc TaskPlugin=task/none SelectType=select/cons_tres \
    SelectTypeParameters=CR_CPU \
    SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_interval=1 \
    "NodeName=a NodeHostname=cluster NodeAddr=127.0.0.1 Port=16001 CPUs=4" \
    "NodeName=b NodeHostname=cluster NodeAddr=127.0.0.1 Port=16002 CPUs=4" \
    "PartitionName=main Nodes=a,b Default=YES"
slurmctld -D &> controller.log &
slurmd -D -N a &> a.log &
slurmd -D -N b &> b.log &
cd - > /dev/null

for _ in {1..300}; do
    if [ "$(sinfo --noheader --responding --states=idle --format=%D 2> /dev/null)" = 2 ]; then
        "$@"
        exit
    fi
    sleep 0.2
done
tail /run/*.log
exit 1
