#!/usr/bin/env bash
# Runs a command beside a single-node Slurm on loopback, and stops that afterwards. It needs root, and Debian's
# slurm-wlm and munge:  tests/slurm.sh .venv/bin/pytest -m slurm
set -euo pipefail
state=$(mktemp -d)
chmod 755 "$state"
export SLURM_CONF=$state/slurm.conf
trap 'kill $(jobs -p); wait; rm -rf "$state"' EXIT

cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=1
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
CONF

mungekey --keyfile "$state/munge.key"
munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" &> "$state/munge.log" &
until [ -S "$state/munge.socket" ]; do sleep 0.1; done
slurmctld -D &> "$state/slurmctld.log" &
slurmd -D &> "$state/slurmd.log" &
timeout 60 bash -c 'until sinfo --noheader --format=%t 2> /dev/null | grep -q idle; do sleep 1; done' || tail "$state"/*.log
"$@"
