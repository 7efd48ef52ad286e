identify() { begin "$EUID" "$(id -g)" "$(id -G)"; }

survey() {
    local able=()
    env --default-signal true && able+=(reset_signals)
    env -S 'true' && able+=(split_strings)
    (ulimit -S -x 1234567 && grep -q ' 1234567 ' /proc/self/limits) && able+=(tag)
    ((BASH_VERSINFO >= 4)) && able+=(bash4)
    able+=($(type -P env setpriv))
    begin "$EUID" "$(id -g)" "${able[@]}"
    [[ $PWD == / || $PWD == "$HOME" ]] || printf %s "$PWD"
}

# A snapshot holds its source's folder, with the variables, input and output of calls in flight.
disinherit() {
    local folder
    for folder in {/var/lib,/var/tmp,/tmp}/anyruntime-*; do
        [[ -O $folder && -f $folder/helper && -d $folder/killed ]] || continue
        rm -rf "$folder" || finish os
    done
}

# Not in /tmp, which is small, and which commands like to empty.
install() {
    local parent
    for parent in /var/lib /var/tmp /tmp; do
        base=$parent/$name
        mkdir -p "$parent" && mkdir -m 711 "$base" "$base/killed" && break
    done || finish os
    begin "$parent"
    printf %s "$BASH_EXECUTION_STRING" >"$base/helper" || finish os
    [[ -e /dev/fd ]] || ln -s /proc/self/fd /dev/fd
    make_private_folder
}

accounts() {
    begin
    head -c 16777216 /etc/passwd 2>/dev/null
    head -c 16777216 /etc/group >&2 2>/dev/null
}

# For one user's calls. Once it is theirs, root writes nothing in it.
make_private_folder() {
    [[ -d $base/$owner ]] && return
    mkdir -m 700 "$base/$owner" && echo "$secret" >"$base/$owner/secret" || finish os
    chown -R "$owner" "$base/$owner" || finish os
}

admit() {
    begin
    make_private_folder
}

make_workdir() {
    begin
    [[ -d $path ]] && return
    mkdir -p "$path" || finish os
    ((EUID != 0)) || chown "$owner" "$path" || finish os
}

# Removes what a call or a job has left.
forget() {
    local litter=("$base/$owner/$subject".*)
    # With a job's id its launch is over, so the note of a kill has done its work.
    [[ -z $job_id ]] || litter+=("/tmp/job_$job_id".* "$base/killed/$subject")
    rm -rf "${litter[@]}"
}
