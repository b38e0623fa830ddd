"""Builds the cached disk images before the Firecracker tests, for machines that build slowly.

With `--system`, this also builds the disk of the host's programs, which the browser test needs.
"""

import os
import sys

from agentenv.images import disks, host_programs, rootfs
from agentenv.images.assets import GuestAssets
from agentenv.images.cache import BuildCache
from agentenv.images.file_view_builder import build_file_view
from agentenv.images.store import find_image
from support.tasks import require_debian_image

if __name__ == "__main__":
    os.environ["AGENTENV_IMAGES"] = os.environ["AGENTENV_TEST_IMAGES"]
    print(rootfs.get_runtime_image(build_file_view(), BuildCache()))
    debian_image = find_image(require_debian_image())
    debian_image.unpack_tree()
    for layer in debian_image.list_layers():
        disks.get_layer_disk(layer)
    if "--system" in sys.argv:
        minimal_image = host_programs.get_minimal_image()
        system_assets = GuestAssets(image_ids=(minimal_image.id,), needs_host_programs=True)
        disks.build_disks(system_assets, build_file_view(), BuildCache())
