# Sourced by the batch script, with the launch's folder as its argument, before the `srun`. However the job ends,
# this records why, and queues the next job if there should be one. It is shell because it needs Slurm's commands,
# which a container lacks. No job waits in the queue ahead of its time, so a plain `scancel` leaves none behind.
set +vx
launch=$1
exec >>"$launch/log.out" 2>&1
unset SLURM_UNBUFFEREDIO # whole lines, so that those of different ranks do not mix

record() { # STATUS TEXT; the status is - unless the launch ends here
  printf '%s\t%s\t%s\n' "$SLURM_JOB_ID" "$1" "$2" >>"$launch/history"
  echo "job $SLURM_JOB_ID $2"
}

stop() {
  record "$@"
  exit "$1"
}

go_on() { # STATUS TEXT
  local next
  next=$(
    dependency=afterany:$SLURM_JOB_ID
    for name in "${!SLURM_@}"; do [ "$name" = SLURM_CONF ] || unset "$name"; done # they describe this job
    sbatch --parsable --requeue --dependency="$dependency" "$0"
  ) || stop 1 "$2; sbatch refused the next job, so launch again to go on"
  record - "$2; job ${next%;*} goes on"
  exit "$1"
}

# Changes whenever work is saved. Hidden files are drafts.
saved_work() { (cd "$launch/progress" && find . -name '.?*' -prune -o -type f -printf '%P %s\n') 2>/dev/null | sort; }

first_error() {
  tail -c "+$((log_start + 1))" "$launch/log.out" |
    grep -a -m1 -E '^(pppo|error): |^srun: error: .*: task' | sed 's/^pppo: //; s/ ends:$/ says why/' | tr '\t' ' '
}

# Slurm's SIGTERM makes the tasks save. Give them half the time until its SIGKILL, which would end this shell too.
wait_for_tasks() {
  local grace
  grace=$(scontrol show config | sed -n 's/^KillWait *= \([0-9]*\).*/\1/p')
  timeout "$((grace / 2 + 1))" tail --pid="$tasks" --sleep-interval=0.2 -f /dev/null
}

ended() {
  local status=$? job why
  trap '' TERM
  trap - EXIT
  job=$(scontrol --oneliner show job "$SLURM_JOB_ID")
  [ ! -e "$launch/finished" ] || stop 0 "finished"
  [ ! -e "$launch/cancelled" ] || stop 143 "was cancelled"
  if [[ $job =~ \ Restarts=([0-9]+) ]] && ((BASH_REMATCH[1] > ${SLURM_RESTART_COUNT:-0})); then
    record - "was pre-empted or requeued, and will start again"
    exit 143
  elif [[ $job == *\ PreemptTime=[0-9]* ]]; then
    go_on 143 "was pre-empted"
  elif [[ $job == *\ Reason=TimeLimit* ]]; then
    status=124 why="was cut off by its time limit"
    [ ! -e "$launch/stalled" ] || wait_for_tasks
  elif [[ $job == *\ JobState=C* ]]; then # COMPLETING or CANCELLED: Slurm ended it
    stop 143 "was cancelled"
  elif ((status == 0)); then
    why="saved a checkpoint before its time limit"
  else
    [ ! -s "$launch/status" ] || status=$(<"$launch/status")
    why="failed: $(first_error)"
    ((status != 2)) || stop 2 "$why" # bad input, which no retry mends
    [ ! -e "$launch/no-progress" ] || stop "$status" "$why"
  fi
  if [ "$(saved_work)" != "$saved_before" ]; then
    rm -f "$launch/stalled"
  elif [ -e "$launch/stalled" ]; then
    stop "$((status ? status : 1))" "$why; this is the second job in a row that saved nothing"
  else
    printf %s "$saved_before" >"$launch/stalled"
  fi
  go_on "$status" "$why"
}

# In the background, so that the trap runs at once even if the tasks hang, and before Slurm kills this shell.
srun() {
  command srun "$@" &
  tasks=$!
  wait "$tasks"
}

[ ! -e "$launch/cancelled" ] || stop 143 "was cancelled"
rm -f "$launch/status"
log_start=$(stat -c %s "$launch/log.out") saved_before=$(saved_work)
# The last job's tasks may have saved after its shell had ended.
[ "$(cat "$launch/stalled" 2>/dev/null)" = "$saved_before" ] || rm -f "$launch/stalled"
trap ended EXIT TERM
# A job that Slurm requeued only after it had queued its successor takes that one's place.
scancel --user="$UID" --name="$SLURM_JOB_NAME" --state=PENDING

# A tenth of the job, and at most ten minutes, is kept for the last checkpoint.
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
margin=$(((end - $(date +%s)) / 10))
export PPPO_DEADLINE=$((end - (margin < 600 ? margin : 600))) PPPO_HEAD_NODE=$head_node
echo "job $SLURM_JOB_ID started on $SLURM_JOB_NODELIST"
