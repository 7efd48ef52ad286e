# A pipe or a device is refused without being opened.
check_regular() {
    [[ ! -d $path ]] || fail "Is a directory"
    [[ -f $path || ! -e $path ]] || fail "Invalid argument"
}

send_file() {
    local size
    check_regular
    size=$(stat -L -c %s "$path") || finish os
    if [[ -z $limit ]]; then
        cat "$path"
    else
        ((size <= limit)) || finish too_large
        head -c $((limit + 1)) "$path"
    fi || finish os
}

read_file() {
    begin
    send_file
}

download() {
    if [[ -d $path ]]; then
        begin folder
        tar -c -f - -C "$path" . || finish os $?
    else
        begin file $(stat -L -c '%a %Y' "$path" 2>/dev/null)
        send_file
    fi
}

# For a user who cannot be given an upload.
receive() {
    begin
    head -c "$size" >"$files.$part.0" || finish os
}

content() {
    if [[ $inline ]]; then printf %s "${inline:1}" | base64 -d; else cat "$files".input.*; fi
}

# The mode comes first: a refusal then loses nothing, and no secret is ever exposed.
set_mode() {
    [[ -z $mode || $(stat -L -c %a "$path") == "$mode" ]] || chmod "0000$mode" "$path" || finish os
}

write_file() {
    local parent=${path%/*}/ above
    begin
    check_regular
    [[ $path != */ ]] || fail "Is a directory"
    if [[ ! -d $parent ]]; then
        above=${parent%/}
        while [[ $above && ! -e $above ]]; do above=${above%/*}; done
        [[ -d $above/ ]] || fail "Not a directory"
        mkdir -p "$parent" || finish os
    fi
    # A copy leaves the mode of another user's file alone.
    [[ $mtime && -e $path && ! -O $path && $EUID != 0 ]] && mode= mtime=
    [[ -z $mode ]] || (umask 077 && : >>"/.$path") || finish os
    set_mode
    content >"/.$path" || finish os # bash gives some names under /dev meanings of its own.
    [[ ${#mode} != 4 ]] || set_mode # Writing has cleared the set-id bits.
    [[ -z $mtime ]] || touch -d "@$mtime" "$path"
    [[ $inline ]] || rm -f "$files".input.*
}

# A link such as /bin is followed, but none that another user has planted.
remove_if_planted() {
    [[ $1 != . && -L $path/$1 ]] || return 0
    case $(stat -c %u "$path/$1") in
        0 | "$EUID") [[ -d $path/$1 ]] ;;
        *) false ;;
    esac || rm "$path/$1" || finish os
}

# Says which of `folders` exist, as those keep their modes.
find_folders() {
    local folder
    begin
    for folder in "${folders[@]}"; do
        remove_if_planted "$folder"
        if [[ -d $path/$folder ]]; then
            printf 1
        elif [[ -e $path/$folder || ($folder == . && -e $path) ]]; then
            fail "Not a directory"
        else
            printf 0
        fi
    done
    mkdir -p "$path" || finish os
}

unpack() {
    local name
    begin
    for name in "${folders[@]}"; do remove_if_planted "$name"; done # The upload took a while.
    for name in "${others[@]}"; do
        [[ -L $path/$name || ! -d $path/$name ]] || fail "Is a directory"
    done
    cat "$files".input.* | tar -x -p -o -f - -C "$path" || finish os
    rm -f "$files".input.*
}
