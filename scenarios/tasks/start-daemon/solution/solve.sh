#!/bin/bash
set -e
mkdir -p /run/pongd
sed -i 's/^port = .*/port = 7070/' /app/pongd.conf
/app/pongd
