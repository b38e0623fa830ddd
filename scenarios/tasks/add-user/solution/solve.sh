#!/bin/bash
set -e
useradd --create-home backup-bot
install -D -o root -g backup-bot -m 640 /app/token /etc/backup/token
rm /app/token
