"""Shell commands that create state, and a command that prints all of it."""

# The values of the filtered variables differ between any two shells, or change with time.
INSPECT_SHELL = r"""\builtin echo "$? $_ ${PIPESTATUS[*]} $$ $0 ${!-} $- $#" "$@"; \builtin hash
\builtin pwd; \builtin pwd -P; \builtin dirs; \builtin shopt -p; \builtin set +o; \builtin trap -p
\builtin alias; \builtin declare -f; \builtin complete -p; \builtin umask; \builtin ulimit -aS
\builtin ulimit -aH; \builtin enable -n; \builtin jobs -l
\builtin mapfile -t load </proc/loadavg; load=${load##* }
\builtin declare -p | /bin/grep -avE \
  '^declare -\S+ (SECONDS|S?RANDOM|BASH_LINENO|HISTCMD|BASH_CMDS|DIRSTACK)'
\builtin :"""

# By name: the commands that create a state, and one that depends on it.
SHELL_STATES = {
    "finished jobs": (
        ["(exit 3) & A=$!; /bin/true; (exit 127) & B=$!; sleep 9 & kill $!", "wait $!"],
        "wait $A; echo $?; wait $B; echo $?; wait $!; echo $?",
    ),
    "job that nobody waited for": (
        ["(exit 4) &", "while kill -0 $! 2>/dev/null; do :; done"],
        "wait $!; echo $?",
    ),
    "disowned job": (
        [": & disown; while kill -0 $! 2>/dev/null; do :; done"],
        "wait $!; echo $?",
    ),
    "functions": (
        [
            "shopt -s extglob",
            "f() { case $1 in +(a)) echo a;; esac; }; export -f f",
            "shopt -u extglob; g-h() { cat <<EOF\n}\n'$1\nEOF\n}; readonly -f g-h",
            "cd() { echo no; }; declare() { echo no; }; trap() { echo no; }",
        ],
        "f aa; g-h x; bash -c 'f a'",
    ),
    "variables": (
        [
            "unset HOME PS4 OPTERR HOSTNAME LINENO; export -n PATH; export EMPTY; IFS=:a",
            r"text=$'a\ndeclare -- b=\"\\\n\t\xff$x`'; readonly text; export SHELLOPTS",
            "number=1+1 upper=low; declare -i number; declare -u upper; declare -n reference=text",
            "sparse=([3]='a b' [9]=$'\\n)'); declare -a none; declare -Ar constant=(['a ]']='\"')",
            "declare -A map; for n in {1..200}; do map[k$n]=$n; done; [[ ab =~ (a)(b) ]]",
        ],
        'echo "${!map[@]}" "$reference" "${BASH_REMATCH[2]}"; /usr/bin/env',
    ),
    "special variables without their meaning": (
        ["unset RANDOM SECONDS; RANDOM=4 SECONDS=text"],
        "echo $RANDOM $RANDOM $SECONDS",
    ),
    "SECONDS": (["SECONDS=500000", "echo"], "echo $((SECONDS / 1000))"),
    "options": (
        [
            "set -aufC -o pipefail; shopt -s nullglob; shopt -u sourcepath",
            "set -- '' 'a b' -- $'\\n'",
        ],
        "x=1; declare -p x",
    ),
    "errexit after a failure": (["set -e", "false && : ; ! :; :"], "echo $?"),
    "POSIX mode": (["a-b() { :; }; set -o posix"], "echo $POSIXLY_CORRECT"),
    "xtrace to stdout": (["BASH_XTRACEFD=1; set -x", "/bin/true"], "set +x"),
    "exit code": (["true | false | (exit 7)"], ":"),
    "aliases": (
        ["alias ll='echo \"it'\\''s\"' two=$'echo 1\\necho 2' printf=false echo='echo x'"],
        "ll; two",
    ),
    "traps": (
        [
            "trap 'echo \"it'\\''s\"\necho' USR1; trap '' TERM; trap 'echo exit' EXIT",
            "trap 'e+=1' ERR",
        ],
        "kill -USR1 $$; kill $$; false; echo $e",
    ),
    "DEBUG trap": (["trap 'echo noise; last=$BASH_COMMAND' DEBUG", ":"], "set -T"),
    "PROMPT_COMMAND": (["PROMPT_COMMAND='cd /tmp'", "cd /"], "pwd"),
    "hash table": (
        [
            "mkdir /tmp/bin; PATH=/tmp/bin:$PATH; hash -p /bin/echo say",
            "ls; ls; cp /bin/true /tmp/bin/ls",
        ],
        "ls -d /; say hi",
    ),
    "umask, rlimits and completions": (
        ["umask 027; ulimit -Sn 200; ulimit -t 5000; complete -W 'a b' c; enable -n test"],
        "sh -c 'ulimit -n'",
    ),
    "file size limit": (["ulimit -f 0", "x=1"], "echo $x"),
    "directory stack": (["cd /usr; pushd /tmp; pushd /etc; OLDPWD=/var"], "popd; cd -"),
    "directory through a symlink": (
        ["mkdir -p /tmp/a/b; ln -s a/b /tmp/link; cd /tmp/link; PWD=/wrong"],
        "cd ..; pwd",
    ),
    "renamed directory": (
        ["mkdir -p /tmp/a/b /tmp/c; cd /tmp/a/b; touch f", "mv /tmp/a /tmp/c/d"],
        "ls . /tmp; cd ..; pwd",
    ),
    "replaced directory": (
        ["mkdir /tmp/a; cd /tmp/a; touch f", "mv /tmp/a /tmp/b; mkdir /tmp/a; mv /tmp/b /tmp/a"],
        "ls -A . /tmp /tmp/a; cd .; ls",
    ),
    "deleted directory": (
        ["mkdir /tmp/a; cd /tmp/a", "rmdir /tmp/a; mkdir /tmp/a; touch /tmp/a/f"],
        "ls -A . /tmp; touch g; cd .; ls",
    ),
    "open files": (
        [
            "seq 5 >/tmp/in; exec 3</tmp/in 4>/tmp/out 5>&4 6>&1 7>>/tmp/log {null}>/dev/null",
            "read -u 3; echo a >&4",
            "/bin/echo b >&5",
        ],
        "cat <&3; echo c >&4; echo d >&5; echo e >&6; echo f >&7; echo >&$null; cat /tmp/{out,log}",
    ),
    "directory in /proc": (["cd /proc/self"], "cat comm"),
    "files in /dev/shm": (["mkdir /dev/shm/a; cd /dev/shm/a; exec 3>f"], "echo a >&3; cat f"),
    "process substitution": (["read x < <(echo a; exit 3); wait $!", ":"], "wait $!; echo $?"),
    "relative PATH": (["cp /bin/true .; PATH=.:$PATH; env true; mv true t; t", "cd /"], "t"),
    "job control and history": (["set -mbH -o history; shopt -s extdebug lastpipe"], "set +m"),
    "second shell": (["/bin/true; exit 3", "x=$$"], "echo $x"),
    "seeded RANDOM": (["RANDOM=42", ": $RANDOM", "x=1"], "echo $RANDOM $RANDOM"),
}
