#!/usr/bin/env bash
# A real Slurm that nothing else can see or reach: the hosts login, n1, n2 and n3 are network namespaces on a
# bridge of their own. It has no accounting, so no sacct. Needs root and the packages of .ci/packages.
#
#   cluster.sh FOLDER run | down | pids | on HOST COMMAND...
#
# `run` prints a line once the cluster is up, and takes it down when standard input closes.
# FOLDER/bin gets Slurm's commands, which work from outside. The partition `urgent` pre-empts the other two:
# jobs in `batch` are then requeued, and jobs in `scavenge` are cancelled.
set -euo pipefail
self=$(realpath "$0") home=$(realpath -m "$1") action=$2
shift 2
space=pppo-$(cksum <<<"$home" | cut -d' ' -f1)
hosts=(login n1 n2 n3)
export SLURM_CONF=$home/slurm.conf

on() {
  exec nsenter "--net=/run/netns/$space-$1" unshare --mount --uts \
    bash -c 'mount --bind "$1" /etc/hosts && hostname "$2" && exec "${@:3}"' - "$home/hosts" "$@"
}

pids() {
  for host in "${hosts[@]}"; do ip netns pids "$space-$host" 2>/dev/null || true; done
}

down() {
  for _ in {1..100}; do
    mapfile -t alive < <(pids)
    ((${#alive[@]})) || break
    kill -KILL "${alive[@]}" 2>/dev/null || true
    sleep 0.1
  done
  for host in "${hosts[@]}"; do ip netns delete "$space-$host" 2>/dev/null || true; done
}

network() {
  echo "127.0.0.1 localhost" >"$home/hosts"
  for index in "${!hosts[@]}"; do
    local host=${hosts[index]} address=10.99.0.$((index + 1))
    ip netns add "$space-$host"
    if ((index == 0)); then
      ip -n "$space-login" link add lan type bridge
    else
      ip -n "$space-$host" link add lan type veth peer name "to-$host" netns "$space-login"
      ip -n "$space-login" link set "to-$host" master lan up
    fi
    printf '%s\n' "address add $address/24 dev lan" "link set lan up" "link set lo up" | ip -n "$space-$host" -batch -
    echo "$address $host" >>"$home/hosts"
  done
}

configure() {
  mkdir -p "$home"/{bin,state}
  install -m 600 <(head -c 256 /dev/urandom) "$home/munge.key"
  for gpu in 0 1 2 3 4 5 6 7; do mknod "$home/gpu$gpu" c 1 3; done # Slurm only wants a device to be there
  echo "Name=gpu File=$home/gpu[0-7]" >"$home/gres.conf"
  printf '%s\n' >"$SLURM_CONF" \
    ClusterName=pppo SlurmctldHost=login SlurmUser=root MailProg=/bin/true MpiDefault=none \
    "AuthInfo=socket=$home/munge,cred_expire=10" "StateSaveLocation=$home/state" "SlurmctldPidFile=$home/login.pid" \
    "SlurmdSpoolDir=$home/%n" "SlurmdPidFile=$home/%n.pid" SlurmdParameters=config_overrides \
    ProctrackType=proctrack/linuxproc TaskPlugin=task/none KillWait=10 MessageTimeout=60 ReturnToService=2 \
    SelectType=select/cons_tres SelectTypeParameters=CR_Core GresTypes=gpu \
    SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0 \
    PreemptType=preempt/partition_prio PreemptMode=REQUEUE \
    "NodeName=n[1-3] CPUs=96 RealMemory=2000000 Gres=gpu:8" \
    "PartitionName=batch Nodes=ALL Default=YES" \
    "PartitionName=scavenge Nodes=ALL PreemptMode=CANCEL" \
    "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF"
  for command in sbatch squeue scancel scontrol sinfo; do
    # Jobs inherit PATH, and on their nodes they should find the real commands.
    printf '#!/usr/bin/env bash\nPATH=%q exec bash %q %q on login %s "$@"\n' "$PATH" "$self" "$home" "$command" |
      install /dev/stdin "$home/bin/$command"
  done
}

daemon() { (on "$@") </dev/null >>"$home/$1.log" 2>&1 & }

eventually() {
  for _ in {1..600}; do
    ! "$@" || return 0
    sleep 0.2
  done
  tail "$home"/*.log >&2
  return 1
}

all_idle() { [ "$(on login sinfo --noheader --partition=batch --states=idle --format=%D 2>/dev/null)" = 3 ]; }

run() {
  trap down EXIT
  configure
  network
  daemon login munged --foreground --force "--socket=$home/munge" "--key-file=$home/munge.key" \
    "--pid-file=$home/munge.pid" "--seed-file=$home/munge.seed"
  eventually test -S "$home/munge"
  daemon login slurmctld -D
  for host in "${hosts[@]:1}"; do daemon "$host" slurmd -D; done
  eventually all_idle
  echo up
  cat
}

case $action in
run | down | pids | on) "$action" "$@" ;;
*) echo "unknown action $action" >&2 && exit 2 ;;
esac
