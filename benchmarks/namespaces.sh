#!/bin/bash
# Runs two ranks over TCP between two network namespaces, which it makes and removes. It needs root.
# Usage: benchmarks/namespaces.sh kill|unplug MODEL FLAG...
# After one reply, it kills rank 1 or takes its link down in mid-stream, and shows how everything ends.
set -u
fault=$1
bin=$(cd "$(dirname "$0")/../.venv/bin" && pwd)
work=$(mktemp -d)
ns=octavo$$
shift

clean_up() {
    for n in 1 2; do
        ip netns pids "$ns-$n" | xargs -r kill -9
        ip netns delete "$ns-$n"
    done
    rm -r "$work"
}
trap clean_up EXIT
ip netns add "$ns-1" && ip netns add "$ns-2" || exit
ip link add wire netns "$ns-1" type veth peer name wire netns "$ns-2"
for n in 1 2; do
    ip -n "$ns-$n" address add "10.77.0.$n/24" dev wire
    for link in lo wire; do ip -n "$ns-$n" link set "$link" up; done
done
# The kernel takes up to a second to mark a link as running, and MPI ignores one that is not.
for n in 1 2; do
    timeout 10 sh -c "until ip -n $ns-$n link show wire | grep -q 'state UP'; do sleep 0.1; done" || exit
done
# This script stands in for ssh, which mpiexec calls with -x, a host and a command.
printf '#!/bin/sh\nhost=$2; shift 2; exec ip netns exec "%s-${host##*.}" sh -c "$*"\n' "$ns" > "$work/ssh"
chmod +x "$work/ssh"
first() { ip netns exec "$ns-1" "$@"; }
ask() { first curl -sN --noproxy '*' --max-time 60 127.0.0.1:8000/v1/completions -d "$1"; }

first env HF_HUB_OFFLINE=1 UCX_TLS=tcp,self timeout 180 "$bin/mpiexec" -launcher ssh -launcher-exec "$work/ssh" \
    -hosts 10.77.0.1,10.77.0.2 -iface wire -disable-auto-cleanup -n 2 \
    sh -c 'trap : INT TERM USR1; "$@"; exit $?' - "$bin/octavo" serve "$@" < /dev/null > "$work/log" 2>&1 &
launcher=$!
until grep -q curl "$work/log" || ! kill -0 $launcher 2> /dev/null; do sleep 0.5; done
ask '{"prompt": "The capital of France is", "temperature": 0, "max_tokens": 24}'
echo
echo "Bytes over the wire: $(first cat /sys/class/net/wire/statistics/rx_bytes)"

ask '{"prompt": "a", "max_tokens": 1000, "ignore_eos": true, "stream": true}' | grep . | tail -2 &
sleep 1
began=$SECONDS
if [ "$fault" = kill ]; then
    for pid in $(ip netns pids "$ns-2"); do [ "$(cat "/proc/$pid/comm")" = octavo ] && kill -9 "$pid"; done
else
    ip -n "$ns-2" link set wire down
fi
wait $launcher
echo "mpiexec ended with status $? after $((SECONDS - began)) s"
sleep 3
echo "Processes left: $(for n in 1 2; do ip netns pids "$ns-$n"; done | xargs -r ps -o comm= -p | xargs)"
cat "$work/log"
