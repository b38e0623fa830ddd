"""A property test: a fork, a loaded save and a recovered guest equal the original shell.

AGENTENV_TEST_SHELL_EPISODES sets the number of generated episodes.
"""

import difflib
import os
import random

import pytest

import agentenv
from support.helpers import kill_process, require_backend
from support.shell_states import INSPECT_SHELL
from support.tasks import require_debian_image

_EPISODE_COUNT = int(os.environ.get("AGENTENV_TEST_SHELL_EPISODES", 2))
_PHASE_COUNT, _COMMANDS_PER_COPY = 2, 6
# {a} and {b} are paths, {image} is a path of the image, and {x} and {y} are names.
_FILE_COMMANDS = (
    "mkdir -p {a}",
    "mkdir -p {a} && head -c 100 /dev/urandom >{a}/file",
    "date +%N >>{a}",
    "mktemp -p /work",
    "mv -T {a} {b}",
    "rm -rf {a}",
    "ln {a} {b}",
    "ln -s {a} {b}",
    "mkfifo {a}.fifo",
    "chmod 1750 {a}; chown -h 7:8 {a}",
    "touch -h -d @1234567890.5 {a}",
    "truncate -s 3M {a}",
    "set-xattr {a} user.{x} $RANDOM$$",
    "set-xattr {image} user.{x} value",
    "rm -rf {image}",
    "rm -rf {image}; mkdir {image}",
    "mv -T {image} {a}",
    "cp -a {image} {a}",
    "ln {image} {a}",
    "date +%N >>{image}",
    "chmod 700 {image}",
)
_SHELL_COMMANDS = (
    "{x}=$(date +%N)",
    "export {x}=$'a\\n\"b' {y}",
    "unset {x} HOME",
    "readonly {x}",
    "declare -A map_{x}+=([$RANDOM]=1)",
    "{x}() {{ echo {y} $1; }}",
    "alias {x}='echo {y}'",
    "mkdir -p {a}; cd {a}",
    "cd {image}",
    "pushd {a}",
    "set -- $(date +%N) '' {x}",
    "set -o pipefail; shopt -s extglob",
    "trap 'echo {x} >>/work/trapped' EXIT USR1",
    "(exit 3) & wait $!",
    "RANDOM=$RANDOM",
    "exec 3>>/work/log; echo {x} >&3",
    "umask 077; ulimit -Sn 500",
    "true | false",
    "exit 5",
)
_PATHS = [f"/work/{name}" for name in ("a", "b", "a/c", "b/c", "a/file", "a/c/file")]
_IMAGE_PATHS = ["/etc/apt", "/etc/apt/apt.conf.d", "/etc/issue", "/etc/skel", "/etc/skel/.bashrc"]
# The image has no setfattr or getfattr.
_XATTR_PROGRAM = r"""#!/usr/bin/tcc -run
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
int main(int argc, char **argv) {
  if (strstr(argv[0], "set-")) return lsetxattr(argv[1], argv[2], argv[3], strlen(argv[3]), 0);
  for (int index = 1; index < argc; index++) {
    char names[4096], value[4096];
    long size = llistxattr(argv[index], names, sizeof names);
    for (char *name = names; name < names + size; name += strlen(name) + 1) {
      int length = lgetxattr(argv[index], name, value, sizeof value);
      printf("%s %s=%.*s\n", argv[index], name, length, value);
    }
  }
  return 0;
}
"""
_INSPECT_FILES = r"""(cd /; set -- /work /etc/apt /etc/issue /etc/skel; {
find "$@" ! -type d -printf '%p %y %m %U:%G %s %n %T@ %l\n' -o -printf '%p %m %U:%G %T@\n'
find "$@" -type f -exec md5sum {} +; find "$@" -exec list-xattrs {} +
find "$@" -type f -links +1 -printf '%i %p\n' | sort -k2 |
  awk '{ print paths[$1] = paths[$1] " " $2 }'
} 2>&1 | sort)"""


def generate_command(generator):
    template = generator.choice(generator.choice([_FILE_COMMANDS, _FILE_COMMANDS, _SHELL_COMMANDS]))
    (a, b), (x, y) = generator.sample(_PATHS, 2), generator.sample(["p", "q", "r"], 2)
    return template.format(a=a, b=b, x=x, y=y, image=generator.choice(_IMAGE_PATHS))


def run_step(envs, command):
    observations, *_, info = envs.step([command])
    assert not info, command
    return observations["output"][0]


def inspect_state(envs):
    """Return the state of the shell and of the files, except what inspecting them changes."""
    output = run_step(envs, f"\\builtin :; {INSPECT_SHELL}\n{_INSPECT_FILES}")
    return [line for line in output.splitlines() if not line.startswith("declare -a load=")]


def assert_same_state(envs, expected, description, commands):
    differences = list(difflib.unified_diff(expected, inspect_state(envs), lineterm="", n=0))
    assert not differences, "\n".join([description, *differences, "after:", *commands])


@pytest.mark.parametrize("seed", range(_EPISODE_COUNT))
def test_fork_save_and_recovery_equal_the_original(tmp_path, seed):
    require_backend("sandbox")
    generator, commands = random.Random(seed), []
    with agentenv.make_vec("Shell-v0", 1, backend="sandbox", image=require_debian_image()) as envs:
        envs.reset(seed=0)
        for name in ("set-xattr", "list-xattrs"):
            envs.call("put_file", f"/usr/local/bin/{name}", _XATTR_PROGRAM, 0o755)
        output = run_step(envs, "mkdir /work; set-xattr /work user.a b; list-xattrs /work")
        assert output == "/work user.a=b\n"
        for _ in range(_PHASE_COUNT):
            for name in generator.sample(["fork", "save", "kill"], 3):
                for _ in range(_COMMANDS_PER_COPY):
                    commands.append(generate_command(generator))
                    run_step(envs, commands[-1])
                inspect_state(envs)  # It starts a new shell if the last one has exited.
                expected = inspect_state(envs)
                assert {"/work user.a=b", "declare -fr _done"} <= {*expected}
                commands.append(f"# {name}")
                if name == "fork":
                    with envs.fork(1) as copies:
                        assert_same_state(copies, expected, "the fork", commands)
                elif name == "save":
                    envs.save(tmp_path / "save")
                    with agentenv.load_vec(tmp_path / "save") as copies:
                        assert_same_state(copies, expected, "the loaded save", commands)
                else:
                    kill_process(envs.status()[0].pid)
                assert_same_state(envs, expected, f"the original after a {name}", commands)
        assert envs.status()[0].restarts == _PHASE_COUNT
