# A job's output goes to files.out and files.err, and its outcome to files.result.

# Frees the disk between the head and the tail of long output, where `fallocate` can.
trim_logs() {
    local log size
    while sleep 0.5 && kill -0 "$wrapper"; do
        for log in "$files".{out,err}; do
            size=$(stat -c %s "$log") || return
            ((size < 2 * limit + 65536)) || fallocate -p -o "$limit" -l $((size - 2 * limit)) "$log"
        done
    done
}

supervise() {
    exec 3>&- 4>&- 5>&- 6>&-
    [[ -z $limit ]] || trim_logs &
    if [[ $timeout ]] && sleep "$timeout"; then
        : >"$files.late"
        kill_members
    fi
    wait
}

await_mark() {
    while kill -0 "$3" && ! tail -c "+$(($2 + 1))" "$1" | grep -qF "${mark}end"; do
        sleep 0.01
    done
}

# A job's token is on a command line. Whoever knew its mark could cut its output short.
add_secret() { read -r secret <"$own/secret" && mark+=$secret; }

hundredths() { read -r "$1" _ </proc/uptime && printf -v "$1" %s "$((10#${!1/./}))"; }

send_input() {
    cat "$files".input.*
    (($? <= 128 || $? == 141)) || : >"$files.starved"
}

job() {
    local wrapper=$BASHPID state=exited supervisor sizes began ended late=
    add_secret
    ulimit -S -x $((tag + 1))
    # The platform's own guard against a repeated launch is removed with the job's files.
    grep -qsxF "$token" "$own/launched" && exit
    echo "$token" >>"$own/launched"
    exec 5>>"$files.out" 6>>"$files.err" </dev/null >/dev/null 2>&1
    if ! cd -P -- "$cwd" 2>&6; then
        echo refused >"$files.result"
        exit
    fi
    if [[ $has_script ]]; then
        cat "$files".script.* >"$files.sh" || exit
        argv+=("$files.sh")
    fi
    open_pipes 5 6 || exit
    hundredths began
    if [[ $has_input ]]; then launch send_input; else launch :; fi
    apart supervise
    supervisor=$!
    await_leader
    hundredths ended
    [[ -e $files.starved ]] && state=starved
    kill -KILL -- "-$supervisor"
    [[ -e $files.late ]] && late=late && kill_members
    : >"$files.ended"
    sizes=($(stat -c %s "$files".{out,err}))
    close_pipes
    await_mark "$files.out" "${sizes[0]}" "${copiers[0]}"
    await_mark "$files.err" "${sizes[1]}" "${copiers[1]}"
    dismiss_copiers
    echo "$state" "${sizes[@]}" "$code" $((ended - began)) "$late" >"$files.result"
    exit 0
}

# For when the SDK's launch cannot be used.
detach_job() {
    call=$job_call
    apart main </dev/null >/dev/null 2>&1
}

# One byte more than `limit` of the first $2 bytes, if there are as many, and then the rest.
send_log() {
    local size from=0 ends
    if [[ $2 ]] && { [[ -z $limit ]] || (($2 <= limit)); }; then
        cat "$1"
        return
    fi
    size=$(stat -c %s "$1") || return
    ends=${2:-$size}
    if [[ $limit ]] && ((ends > limit + 1)); then
        head -c $((limit / 2 + 1)) "$1"
        from=$((ends - (limit - limit / 2)))
    fi
    tail -c "+$((from + 1))" "$1" | head -c $((size - from))
} 2>/dev/null

read_result() { read -r state out_size err_size code took late <"$files.result"; } 2>/dev/null

# It replies with the job's own mark, so the marks in the logs end the reply.
look() {
    local state= out_size= err_size= code= took= late= round
    add_secret
    for ((round = 0; round < patience; round++)); do
        read_result && break
        if ((round < 25)); then sleep 0.02; else sleep 0.2; fi
    done
    if ! read_result; then
        if ! grep -qsxF "$token" "$own/launched"; then
            state=unlaunched
        elif [[ $(carrying $((tag + 1))) ]]; then
            state=running
        elif ! read_result; then
            state=lost
        fi
    fi
    begin "$state" "$code" "$took" "$late"
    if [[ $state != running || $with_output ]]; then
        send_log "$files.out" "$out_size"
        send_log "$files.err" "$err_size" >&2
    fi
    finish unfinished
}
