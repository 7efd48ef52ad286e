# A job's output goes to files.out and files.err, and its outcome to files.result.

# Frees the disk between the head and the tail of long output, where `fallocate` can.
trim_logs() {
    local log size
    while sleep 0.5 && kill -0 $$; do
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
    until tail -c "+$(($2 + 1))" "$1" | grep -qF "${mark}end"; do
        kill -0 "$3" || return
        sleep 0.01
    done
}

job() {
    local supervisor sizes late=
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
    if [[ $has_input ]]; then launch cat "$files".input.*; else launch :; fi
    apart supervise
    supervisor=$!
    wait "$leader"
    code=$?
    kill -KILL -- "-$supervisor"
    [[ -e $files.late ]] && late=late && kill_members
    : >"$files.ended"
    sizes=($(stat -c %s "$files".{out,err}))
    close_pipes
    await_mark "$files.out" "${sizes[0]}" "${copiers[0]}"
    await_mark "$files.err" "${sizes[1]}" "${copiers[1]}"
    dismiss_copiers
    echo exited "${sizes[@]}" "$code" "$late" >"$files.result"
    exit 0
}

# One byte more than `limit` of the first $2 bytes, if there are as many, and then the rest.
send_log() {
    local size from=0 ends
    size=$(stat -c %s "$1") || return
    ends=${2:-$size}
    if [[ $limit ]] && ((ends > limit + 1)); then
        head -c $((limit / 2 + 1)) "$1"
        from=$((ends - (limit - limit / 2)))
    fi
    tail -c "+$((from + 1))" "$1" | head -c $((size - from))
} 2>/dev/null

read_result() { read -r state out_size err_size code late <"$files.result"; } 2>/dev/null

# Its token is the job's, so the marks in the logs end the reply.
look() {
    local state= out_size= err_size= code= late=
    until read_result; do
        if ! grep -qsxF "$token" "$own/launched"; then
            state=unlaunched
        elif [[ $(carrying $((tag + 1))) ]]; then
            state=running
        elif ! read_result; then
            state=lost
        fi
        [[ $state == running || $state == unlaunched ]] && ((patience-- > 0)) || break
        sleep 0.02
    done
    begin "$state" "$code" "$late"
    if [[ $state != running || $with_output ]]; then
        send_log "$files.out" "$out_size"
        send_log "$files.err" "$err_size" >&2
    fi
    finish unfinished
}
