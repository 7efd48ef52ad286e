# The helper that a Prime sandbox runs for each call. It takes bash 4, and coreutils or BusyBox.
#
# A call is shell assignments in ANYRUNTIME_CALL, with a function's name in `verb`. On stdout and
# on stderr the reply is: the mark, a header line, the payload, the mark, a trailer line.

call=$ANYRUNTIME_CALL
unset ANYRUNTIME_CALL
[[ $call != verb=@(job|detach_job|spawn)\ * ]] || inherited=$(export -p)
standard_path=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
export LC_ALL=C PATH=$standard_path # The image's may hold folders that anyone can write to.
unset TAR_OPTIONS CDPATH
umask 022
has_begun= spared_below=

say() { printf '%s%s\n' "$mark" "$*"; }

begin() {
    has_begun=1
    say "$@"
    say >&2
}

finish() {
    [[ $has_begun ]] || begin
    say "$@"
    say "$@" >&2
    exit 0
}

# The harness finds the errno by its text.
fail() {
    [[ $has_begun ]] || begin
    echo "$1" >&2
    finish os
}

main() {
    eval "$call"
    mark=$'\365'$token
    [[ -z $uid || $uid == "$EUID" ]] || finish wrong_user
    own=$base/$EUID
    files=$own/$token
    if [[ $staged ]]; then
        call=$(cat "$files".call.*) || exit
        rm -f "$files".call.*
        eval "$call"
    fi
    "$verb"
    finish ok
}
