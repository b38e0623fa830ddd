"""Gives the agent's bash the environment of a login shell, such as an activated conda."""

import contextlib
import os

from agentenv_guest.system.changed_files import open_regular_file

_MAX_FILE_BYTES = 1 << 16
# The root user's startup files, with the name of Debian's and Ubuntu's original if there is one.
_STOCK_NAMES = {
    "etc/profile": "profile",
    "root/.bashrc": "dot.bashrc",
    "root/.profile": "dot.profile",
    "root/.bash_profile": None,
    "root/.bash_login": None,
}
# Reads the files that `bash --login` does, or else .bashrc, and drops their output, prompts and
# aliases. If /etc/profile replaces PATH with the standard directories, the image's are put back.
SCRIPT = rb"""{
_image_path=$PATH _image_directory=$PWD PS1='$ '
[[ ! -r /etc/profile ]] || . /etc/profile
if [[ $PATH != *"$_image_path"* ]]; then
  _rest=$PATH: PATH=
  while [[ $_rest ]]; do
    if [[ ${_rest%%:*} =~ ^(/usr(/local)?)?/(s?bin|games)$ ]]; then
      PATH+=${_image_path:+:$_image_path} _image_path=
    else
      PATH+=:${_rest%%:*}
    fi
    _rest=${_rest#*:}
  done
  PATH=${PATH#:}
fi
for _file in ~/.bash_profile ~/.bash_login ~/.profile ~/.bashrc; do
  if [[ -r $_file ]]; then . "$_file"; break; fi
done
unalias -a; set +euHm +o history; [[ $PWD == "$_image_directory" ]] || cd "$_image_directory"
unset _image_path _image_directory _rest _file PROMPT_COMMAND TMOUT HISTFILE; PS1= PS2=
} >/dev/null 2>&1"""


def _read_file(path: str, root_fd: int) -> bytes | None:
    if (file := open_regular_file(path, root_fd)) is None:
        return None
    with file:
        return file.read(_MAX_FILE_BYTES)


def is_customized_for_root(root_fd: int) -> bool:
    """Return whether root has startup files besides Debian's, which only slow each reset down."""
    with contextlib.suppress(OSError):
        directory_fd = os.open("etc/profile.d", os.O_DIRECTORY, dir_fd=root_fd)
        try:
            if any(name.endswith(".sh") for name in os.listdir(directory_fd)):
                return True
        finally:
            os.close(directory_fd)
    for path, stock_name in _STOCK_NAMES.items():
        if os.access(path, os.F_OK, dir_fd=root_fd, follow_symlinks=False):
            stock = stock_name and _read_file(f"usr/share/base-files/{stock_name}", root_fd)
            if not stock or _read_file(path, root_fd) != stock:
                return True
    return False
