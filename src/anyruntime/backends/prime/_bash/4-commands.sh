# A command writes to pipes, never to files: `> /dev/stderr` would truncate a file. Children that
# it leaves behind keep those pipes open, so its output ends at a mark and not at end of file.

# Descriptors 3 and 4 are the pipes. `copiers` carry them to $1 and $2.
open_pipes() {
    mkfifo "$files".{1,2} || return
    (trap '' TERM && exec cat) <"$files.1" >&"$1" &
    copiers=($!)
    (trap '' TERM && exec cat) <"$files.2" >&"$2" &
    copiers+=($!)
    exec 3>"$files.1" 4>"$files.2"
}

# Runs "$@" in the background, as a process group of its own.
apart() {
    set -m
    "$@" &
    set +m
}

become_command() {
    exec <&7 >&3 2>&4 3>&- 4>&- 5>&- 6>&- 7<&- 9<&-
    ulimit -S -x "$tag"
    [[ $verb == job ]] || begin "$BASHPID" "${copiers[@]}"
    [[ -e $base/killed/$token || -e $files.late ]] && exit 137
    { echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null
    set -- "$inherited" "${#variables[@]}" "${variables[@]}" "${argv[@]}"
    PATH=$standard_path
    unset -v LC_ALL OLDPWD argv variables copiers
    {
        eval "$1"
        unset OLDPWD SHLVL
        export -- "${@:3:$2}"
    } 2>/dev/null
    shift $(($2 + 2))
    if [[ $1 == */* && ! -e $1 ]] || { [[ $1 != */* ]] && ! type -P -- "$1" >/dev/null; }; then
        printf '%s: not found\n' "$1" >&2
        exit 127
    elif [[ $1 == */* && (-d $1 || ! -x $1) ]]; then
        printf '%s: Permission denied\n' "$1" >&2
        exit 126
    fi
    exec -- "$@"
}

# Runs the command with the output of "$@" as its stdin, and sets `leader` and `feeder`.
launch() {
    exec 7< <(feed "$@") # With a named pipe, opening /dev/stdin would wait for a writer.
    feeder=$!
    apart become_command
    leader=$!
    exec 7<&-
    trap '' TERM HUP INT PIPE
}

# Sets `code`. A command that stopped itself while job control was on ends the first wait early.
await_leader() {
    wait "$leader"
    code=$?
    if ((code >= 147 && code <= 150)) && [[ -e /proc/$leader ]]; then
        while [[ -e /proc/$leader ]]; do sleep 0.05; done
        wait "$leader"
        code=$?
    fi
}

feed() {
    exec 3>&- 4>&- 5>&- 6>&-
    trap '' TERM
    "$@"
}

discard() { exec cat <&"$1" >/dev/null; }

# Ends the output, and leaves descriptors 7 and 8 as readers of the pipes.
close_pipes() {
    kill -KILL "$feeder"
    kill -CONT "${copiers[@]}"
    printf '%s\n' "${mark}ok $code" "${mark}end" >&3
    printf '%s\n' "${mark}ok" "${mark}end" >&4
    exec 7<"$files.1" 8<"$files.2" 3>&- 4>&-
    rm -f "$files".{1,2}
}

# What was left in the background may go on writing.
dismiss_copiers() {
    exec 5>&- 6>&-
    kill -KILL "${copiers[0]}" && apart discard 7
    kill -KILL "${copiers[1]}" && apart discard 8
}

# The platform cannot close stdin, so it comes as sized pieces, of which the last is empty.
relay_stdin() {
    local size
    while read -r size && ((size)); do
        dd bs="$size" count=1 iflag=fullblock || break
    done <&9
    trap - TERM
    exec cat <&9 >/dev/null
}

spawn() {
    ulimit -S -x $((tag + 1))
    cd -P -- "$cwd" 2>/dev/null || { begin && cd -P -- "$cwd"; finish os; }
    exec 5>&1 6>&2
    open_pipes 5 6 || finish no_room
    exec 9<&0 </dev/null >/dev/null 2>&1
    launch relay_stdin
    await_leader
    close_pipes
    trap : TERM # The harness sends it once it has the marks.
    wait "${copiers[@]}"
    dismiss_copiers
    exit 0
}

# Pauses or resumes the copiers of a live process, and says whether it still runs.
flow() {
    [[ -z $resume ]] || kill -CONT $resume
    [[ -z $pause ]] || kill -STOP $pause
    if [[ -e /proc/$leader ]]; then
        begin running
    elif [[ $pause ]]; then
        kill -CONT $pause
    fi
}
