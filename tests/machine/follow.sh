# Sourced inside a test's machine.
block() {  # PAGE HEADING: prints the section's first block of commands
    awk -v heading="$2" '/^#+ / && substr($0, index($0, " ") + 1) == heading {found = 1}
        found && /^```$/ && inside {exit} inside {print} found && /^```sh$/ {inside = 1}' "$1" | grep .
}
follow() {  # PAGE HEADING
    echo "== $1: $2"
    steps=$(block "docs/$1" "$2")
    bash -euo pipefail -c "$steps"
}
eventually() { for _ in $(seq "${patience:-120}"); do eval "$1" && return; sleep "${pause:-0.5}"; done; return 1; }
show() { systemctl show --value -p "$1" kmsplugin; }
