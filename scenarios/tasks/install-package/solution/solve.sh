#!/bin/bash
set -e
cd /app
echo "Version: 1.2" >>greet/DEBIAN/control
chmod -R u=rwX,go=rX greet
dpkg-deb --root-owner-group --build greet greet.deb
dpkg -i greet.deb
